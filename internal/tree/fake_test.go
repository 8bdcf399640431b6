package tree

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"

	"gotest.tools/v3/assert"

	"github.com/unionkit/unionkit/internal/layer"
	"github.com/unionkit/unionkit/internal/layertest"
	"github.com/unionkit/unionkit/internal/tarstream"
)

// parse reads entries in the words of layertest.Tar, separated by commas.
func parse(t testing.TB, text string) (entries []*layer.Entry) {
	for words := range strings.FieldsFuncSeq(text, func(c rune) bool { return c == ',' }) {
		header, _ := layertest.Header(t, words)
		e, err := tarstream.Decoder{Limits: layer.DefaultLimits(), Irregular: new(layer.Irregularities)}.FromTar(header)
		assert.NilError(t, err)
		entries = append(entries, e)
	}
	return entries
}

// fakeLower is a path in a merged tree that is given as a list of all its entries.
type fakeLower struct {
	entry *layer.Entry
	all   map[string]*layer.Entry
}

func newLower(t testing.TB, text string) Lower {
	all := map[string]*layer.Entry{}
	for _, e := range parse(t, text) {
		all[e.Path] = e
	}
	return fakeLower{&layer.Entry{Type: layer.TypeDir}, all}
}

func (l fakeLower) Entry() *layer.Entry { return l.entry }
func (l fakeLower) Footprint() int      { return 0 }

func (l fakeLower) Lookup(name string) (Lower, error) {
	e := l.all[layer.Join(l.entry.Path, name)]
	if e == nil {
		return nil, nil
	}
	return fakeLower{e, l.all}, nil
}

func (l fakeLower) Names() (names []string, _ error) {
	for path := range l.all {
		dir, name := layer.Split(path)
		if dir == l.entry.Path {
			names = append(names, name)
		}
	}
	return names, nil
}

func (l fakeLower) LinkedPaths() (paths []string, _ error) {
	for path, e := range l.all {
		if e.Type == layer.TypeHardLink && e.Link == l.entry.Path {
			paths = append(paths, path)
		}
	}
	return paths, nil
}

// fakeStore describes each path of the layer's directory. It fails where a
// filesystem would.
type fakeStore map[string]string

func (s fakeStore) put(n *Node, description string) error {
	_, taken := s[n.Path()]
	if taken || n.Parent().Parent() != nil && !strings.HasPrefix(s[n.Parent().Path()], "/") {
		return fmt.Errorf("cannot make %s in %s", n.Path(), s)
	}
	s[n.Path()] = description
	return nil
}

func (s fakeStore) SetDirAttrs(*Node, layer.Attrs) error { return nil }
func (s fakeStore) EnterDir(Dir) error                   { return nil }
func (s fakeStore) MakeDir(n *Node) error                { return s.put(n, "/") }
func (s fakeStore) CopyUp(n *Node, _ Lower) error        { return s.put(n, " copy") }

func (s fakeStore) Create(n *Node, e *layer.Entry) (bool, error) {
	switch e.Type {
	case layer.TypeChar:
		return true, nil
	case layer.TypeSymlink:
		return false, s.put(n, " link="+e.Link)
	}
	return false, s.put(n, "")
}

func (s fakeStore) Link(target, n *Node) error {
	_ = s.Remove(n)
	if target.Lost() {
		return nil
	}
	return s.put(n, " hard="+target.Path())
}

func (s fakeStore) MakeRoom(n *Node) error { return s.Remove(n) }

func (s fakeStore) Remove(n *Node) error {
	maps.DeleteFunc(s, func(path, _ string) bool { return strings.HasPrefix(path+"/", n.Path()+"/") })
	return nil
}

func (s fakeStore) Hide(n *Node, certain bool) error {
	if certain {
		return s.put(n, " whiteout")
	}
	return s.put(n, " whiteout?")
}

func (s fakeStore) LeaveDir(dir Dir) error {
	if dir.Node.Parent() == nil {
		return nil
	}
	if dir.Opaque {
		s[dir.Node.Path()] += " opaque"
	}
	if dir.Inherits != nil {
		s[dir.Node.Path()] += " inherits"
	}
	return nil
}

func (s fakeStore) String() string {
	var lines []string
	for _, path := range slices.Sorted(maps.Keys(s)) {
		lines = append(lines, path+s[path])
	}
	return cmp.Or(strings.Join(lines, ", "), "nothing")
}

func newTree(t testing.TB, store Store, lower Lower) *Tree {
	return New(t.Context(), store, Options{
		Lower: lower, LowersUnknown: lower == nil, GuessParents: true,
		Budget: &layer.Budget{Limits: layer.DefaultLimits()}, Irregular: &layer.Irregularities{Strict: true},
	})
}

func addAll(tree *Tree, entries []*layer.Entry) error {
	for _, e := range entries {
		if err := tree.Add(e); err != nil {
			return err
		}
	}
	return nil
}
