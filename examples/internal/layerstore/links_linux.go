package layerstore

// The small files that tie a layer to those below it.

import (
	"crypto/sha256"
	"encoding/base32"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
)

// linkLength is that of the stock drivers' links, 128 of which fit their mount call.
const linkLength = 26

// readLink returns a layer's name in the directory l.
func readLink(dir string) (string, error) {
	link, err := os.ReadFile(dir + "/link")
	if err == nil && len(link) == 0 {
		err = fmt.Errorf("layer %s was never finished: %w", dir, fs.ErrNotExist)
	}
	return string(link), err
}

// readList returns the elements in a file, and none if it is absent.
func readList(file string) ([]string, error) {
	text, err := os.ReadFile(file)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	return strings.Split(string(text), ":"), err
}

// readAncestors returns the ids of the layers below the one in dir.
func (s *Store) readAncestors(dir string) ([]string, error) {
	ids, err := readList(dir + "/lower-layers")
	if err == nil && ids == nil {
		ids, err = s.followLinks(dir + "/lower")
	}
	if err != nil {
		return nil, err
	}
	for _, id := range ids {
		l, err := s.locate(id) // fails for the empty list that a power cut may leave
		if err != nil {
			return nil, err
		}
		if _, err := os.Lstat(l.Diff); err != nil {
			return nil, err
		}
	}
	return ids, nil
}

func (s *Store) followLinks(list string) (ids []string, err error) {
	links, err := readList(list)
	if err != nil {
		return nil, err
	}
	for _, link := range links {
		diff, err := os.Readlink(s.find(link))
		if err != nil {
			return nil, err
		}
		ids = append(ids, filepath.Base(filepath.Dir(diff)))
	}
	return ids, nil
}

// writeLinks makes dir the layer id, on top of parent unless that is the zero Layer.
// The link file comes last, so that no crash leaves what would pass for a base
// layer. It can be repeated.
func (s *Store) writeLinks(dir, id string, parent Layer) error {
	if parent.ID == "" {
		if err := os.MkdirAll(dir+"/empty", 0o700); err != nil {
			return err
		}
	} else if err := s.writeLowers(dir, parent); err != nil {
		return err
	}
	hash := sha256.Sum256([]byte(id))
	link := base32.StdEncoding.EncodeToString(hash[:])[:linkLength]
	err := os.Symlink("../"+id+"/diff", filepath.Join(s.Dir, "l", link))
	if err != nil && !errors.Is(err, fs.ErrExist) {
		return err
	}
	if err := s.writeFile(dir+"/link", link); err != nil {
		return err
	}
	return s.sync(dir, s.Dir+"/l", s.Dir)
}

func (s *Store) writeLowers(dir string, parent Layer) error {
	link, err := readLink(parent.Dir)
	if err != nil {
		return err
	}
	links, err := readList(parent.Dir + "/lower")
	if err != nil {
		return err
	}
	if err := s.writeFile(dir+"/lower", strings.Join(append([]string{"l/" + link}, links...), ":")); err != nil {
		return err
	}
	return s.writeFile(dir+"/lower-layers", strings.Join(append([]string{parent.ID}, parent.ancestors...), ":"))
}

func (s *Store) writeFile(name, text string) error {
	if err := os.WriteFile(name, []byte(text), 0o600); err != nil {
		return err
	}
	return s.sync(name)
}

// sync flushes files and directories, unless NoSync.
func (s *Store) sync(names ...string) error {
	if s.NoSync {
		return nil
	}
	for _, name := range names {
		file, err := os.Open(name)
		if err != nil {
			return err
		}
		if err := errors.Join(file.Sync(), file.Close()); err != nil {
			return err
		}
	}
	return nil
}
