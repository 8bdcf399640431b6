package main

import (
	"cmp"
	"context"
	"crypto/sha256"
	"crypto/sha512"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"runtime"
	"slices"
	"strings"
)

const (
	maxDocument   = 16 << 20 // bytes of JSON; registries allow a quarter of that
	maxDocuments  = 1000     // indexes and manifests looked at, which bounds nesting too
	refAnnotation = "org.opencontainers.image.ref.name"
)

type image struct {
	name   string
	layers []layer // the lowest first
	env    []string
	close  func()
}

type layer struct {
	name   string
	diffID string // the digest of the uncompressed tar, if Apply can check it
	open   func() (io.ReadCloser, error)
}

// eachLayer calls fn on each layer, from the lowest, until one fails.
func (img *image) eachLayer(fn func(i int, l layer, r io.Reader) error) error {
	for i, l := range img.layers {
		r, err := l.open()
		if err == nil {
			err = fn(i, l, r)
			r.Close()
		}
		if err != nil {
			return fmt.Errorf("layer %d (%s): %w", i+1, printable(l.name), err)
		}
	}
	return nil
}

type descriptor struct {
	Digest      string
	Annotations map[string]string
	Platform    *struct{ OS, Architecture string }
}

func (d descriptor) path() string { return "blobs/" + strings.Replace(d.Digest, ":", "/", 1) }

func (d descriptor) names() []string {
	return []string{d.Annotations["io.containerd.image.name"], d.Annotations[refAnnotation], d.Digest}
}

// A document is an index or a manifest, of OCI's or Docker's kind.
type document struct {
	Manifests []descriptor
	Config    descriptor
	Layers    []descriptor
}

type config struct {
	OS, Architecture string

	Config struct{ Env []string }
	RootFS struct {
		DiffIDs []string `json:"diff_ids"`
	}
}

// isForThisMachine takes a configuration that does not say to be.
func (c config) isForThisMachine() bool {
	return cmp.Or(c.OS, "linux") == "linux" && cmp.Or(c.Architecture, runtime.GOARCH) == runtime.GOARCH
}

func openImage(ctx context.Context, path, ref, scratch string) (*image, error) {
	s, err := openStore(ctx, path, scratch)
	if err != nil {
		return nil, err
	}
	var img *image
	switch {
	case s.has("index.json"):
		img, err = readLayout(s, ref)
	case s.has("manifest.json"):
		img, err = readDockerArchive(s, ref)
	default:
		err = errors.New("neither an OCI layout nor a docker save archive: no index.json or manifest.json")
	}
	if err != nil {
		s.close()
		return nil, err
	}
	img.close = s.close
	return img, nil
}

// A savedImage is an entry of a docker save archive's manifest.json.
type savedImage struct {
	Config           string
	RepoTags, Layers []string
}

func (i savedImage) names() []string { return i.RepoTags }

func readDockerArchive(s *store, ref string) (*image, error) {
	var entries []savedImage
	if err := readJSON(s, "manifest.json", "", &entries); err != nil {
		return nil, err
	}
	for _, entry := range named(ref, entries, savedImage.names) {
		var c config
		if err := readJSON(s, entry.Config, "", &c); err != nil {
			return nil, err
		}
		if c.isForThisMachine() {
			return newImage(s, cmp.Or(append(entry.RepoTags, entry.Config)...), c, entry.Layers)
		}
	}
	return nil, errNoImage(ref)
}

func readLayout(s *store, ref string) (*image, error) {
	var index document
	if err := readJSON(s, "index.json", "", &index); err != nil {
		return nil, err
	}
	budget := maxDocuments
	for _, top := range named(ref, index.Manifests, descriptor.names) {
		if img, err := findImage(s, cmp.Or(top.names()...), top, &budget); img != nil || err != nil {
			return img, err
		}
	}
	return nil, errNoImage(ref)
}

// findImage returns the first image for this machine at or below d, if any.
func findImage(s *store, name string, d descriptor, budget *int) (*image, error) {
	if p := d.Platform; p != nil && (p.OS != "linux" || p.Architecture != runtime.GOARCH) {
		return nil, nil
	}
	if *budget--; *budget < 0 {
		return nil, fmt.Errorf("more than %d indexes and manifests", maxDocuments)
	}
	var doc document
	if err := readJSON(s, d.path(), d.Digest, &doc); err != nil {
		return nil, err
	}
	if doc.Config.Digest != "" {
		return readManifest(s, name, &doc)
	}
	for _, child := range doc.Manifests {
		if img, err := findImage(s, name, child, budget); img != nil || err != nil {
			return img, err
		}
	}
	return nil, nil
}

// readManifest returns nil for another machine's image.
func readManifest(s *store, name string, manifest *document) (*image, error) {
	var c config
	if err := readJSON(s, manifest.Config.path(), manifest.Config.Digest, &c); err != nil || !c.isForThisMachine() {
		return nil, err
	}
	var paths []string
	for _, blob := range manifest.Layers {
		paths = append(paths, blob.path())
	}
	return newImage(s, name, c, paths)
}

func newImage(s *store, name string, c config, paths []string) (*image, error) {
	diffIDs := c.RootFS.DiffIDs
	if len(diffIDs) != len(paths) {
		return nil, fmt.Errorf("the manifest has %d layers and the configuration %d", len(paths), len(diffIDs))
	}
	img := &image{name: printable(name), env: c.Config.Env}
	for i, path := range paths {
		if !strings.HasPrefix(diffIDs[i], "sha256:") {
			return nil, fmt.Errorf("layer %d: cannot check the digest %q", i+1, diffIDs[i])
		}
		open := func() (io.ReadCloser, error) { return s.open(path) }
		img.layers = append(img.layers, layer{name: path, diffID: diffIDs[i], open: open})
	}
	return img, nil
}

// named returns the images that have the name ref or, if there are none, a name
// whose tag or last part it is. An empty ref names all.
func named[T any](ref string, images []T, names func(T) []string) []T {
	if ref == "" {
		return images
	}
	endsInRef := func(name string) bool { return strings.HasSuffix(name, ":"+ref) || strings.HasSuffix(name, "/"+ref) }
	var exact, partial []T
	for _, img := range images {
		if slices.Contains(names(img), ref) {
			exact = append(exact, img)
		} else if slices.ContainsFunc(names(img), endsInRef) {
			partial = append(partial, img)
		}
	}
	if len(exact) > 0 {
		return exact
	}
	return partial
}

func errNoImage(ref string) error {
	if ref != "" {
		return fmt.Errorf("no image named %q for linux/%s", ref, runtime.GOARCH)
	}
	return fmt.Errorf("no image for linux/%s", runtime.GOARCH)
}

// readJSON decodes a file of s, and checks its digest if that is given.
func readJSON[T any](s *store, name, digest string, value *T) error {
	file, err := s.open(name)
	if err != nil {
		return err
	}
	defer file.Close()
	text, err := io.ReadAll(io.LimitReader(file, maxDocument+1))
	switch {
	case err != nil:
	case len(text) > maxDocument:
		err = fmt.Errorf("larger than %d bytes", maxDocument)
	case digest != "" && !hasDigest(text, digest):
		err = errors.New("the contents do not match the digest")
	default:
		err = json.Unmarshal(text, value)
	}
	if err != nil {
		return fmt.Errorf("%s: %w", printable(name), err)
	}
	return nil
}

func hasDigest(data []byte, digest string) bool {
	return digest == fmt.Sprintf("sha256:%x", sha256.Sum256(data)) || digest == fmt.Sprintf("sha512:%x", sha512.Sum512(data))
}
