package tree

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"slices"
	"strings"
	"testing"

	"gotest.tools/v3/assert"

	"github.com/unionkit/unionkit/internal/layer"
)

// unknown stands for lowers that the caller has not named.
const unknown = "?"

func applyLayer(t *testing.T, lowers string, entries []*layer.Entry) (*Tree, fakeStore, error) {
	var lower Lower
	if lowers != unknown {
		lower = newLower(t, lowers)
	}
	store := fakeStore{}
	tree := newTree(t, store, lower)
	if err := addAll(tree, entries); err != nil {
		return tree, store, err
	}
	return tree, store, tree.Finish()
}

func permutations(entries []*layer.Entry) (orders [][]*layer.Entry) {
	if len(entries) < 2 {
		return [][]*layer.Entry{entries}
	}
	for i, first := range entries {
		for _, rest := range permutations(slices.Concat(entries[:i], entries[i+1:])) {
			orders = append(orders, slices.Concat([]*layer.Entry{first}, rest))
		}
	}
	return orders
}

func TestRulesInAnyOrder(t *testing.T) {
	for _, test := range []struct{ lowers, layer, want string }{
		{"f", ".wh.f, .wh.absent", "f whiteout"},
		{"f", ".wh.f, f", "f"},
		{"d/, d/old", ".wh.d, d/new", "d/ opaque, d/new"},
		{"d/, d/s/", "d/.wh..wh..opq, d/s/f, d/.wh.s", "d/ opaque inherits, d/s/ opaque, d/s/f"},
		{"d/, d/f", ".wh.d, d/.wh.f", "d whiteout"},
		{"d/, d/f", ".wh.d, d/.wh..wh..opq", "d/ opaque"},
		{"d/, d/f, g", ".wh..wh..opq, d/new", "d/ opaque, d/new, g whiteout"},
		{"p", "p/.wh.x, p/y/.wh..wh..opq", "nothing"},
		{"a/, a/f, b/, b/f", "a link=b, a/.wh.f", "a link=b"},
		{"d/, d/f", "d/g, d/", "d/, d/g"},
		{"d/, d/f", "d/g, e/g", "d/ inherits, d/g, e/, e/g"},
		{"c", "c char=1:3", "c whiteout"},

		{"r/, r/f, l link=r", "l/.wh.f, l/g", "r/ inherits, r/f whiteout, r/g"},
		{"r/, r/f, l link=/../r", "l/.wh..wh..opq, l/g", "r/ opaque inherits, r/g"},
		{"r/, r/f, l link=r", "l/.wh.f, .wh.l", "l whiteout"},
		{"r/, r/f, l link=r", "l/.wh.f, l/", "l/"},
		{"r/, r/f, l link=r", "l/.wh.f, l link=r", "l link=r"},
		{"r/, r/f, l link=r", "l/.wh.f, r link=elsewhere", "r link=elsewhere"},
		{"r/, r/f, l link=r", "l/.wh.f, .wh..wh..opq", "l whiteout, r whiteout"},
		{"r/, r/f, d/, d/l link=../r, m link=d", "d/l/.wh.f, m/.wh.l", "d/ inherits, d/l whiteout"},
		{"r/, r/f, d/, d/l link=../r, m link=d", "d/l/.wh.f, m/.wh.l, .wh.m", "m whiteout, r/ inherits, r/f whiteout"},
		{"l link=l, w link=.wh.x", "l/.wh.f, w/.wh.f", "nothing"},

		{"d/, d/a", "b hard=d/a, .wh.d", "b hard=d/a, d whiteout"},
		{"a, b hard=a, c hard=a, e hard=a", "n hard=a, .wh.c, e", "a copy, b hard=a, c whiteout, e, n hard=a"},

		{unknown, ".wh.f, d/, d/.wh.g", "d/, d/g whiteout?, f whiteout?"},
	} {
		for _, order := range permutations(parse(t, test.layer)) {
			_, store, err := applyLayer(t, test.lowers, order)
			assert.NilError(t, err, test.layer)
			assert.Equal(t, store.String(), test.want, "%s over %s, %s first", test.layer, test.lowers, order[0].Path)
		}
	}
}

func TestRulesInOrder(t *testing.T) {
	for _, test := range []struct{ lowers, layer, want string }{
		{"", "d/s/f, d, d/g", "d/ opaque, d/g"},
		{"", "l link=a, l/f, l link=b, l/f", "a/, a/f, b/, b/f, l link=b"},
		{"", "l link=m, m link=a, l/f, m/, l/g", "a/, a/f, l link=m, m/ opaque, m/g"},
		{"", "up link=../../.., up/f", "f, up link=../../.."},
		{"", "a/b/, s link=a/b, t link=s/.., t/f", "a/, a/b/, a/f, s link=a/b, t link=s/.."},
		{"", "d/f, d hard=d/f", "d hard=d/f"},
		{"", "a, a hard=a", "a"},
		{"", ".wh..wh.plnk/1.2, .wh..wh.orph/x, a hard=.wh..wh.plnk/1.2", "a hard=.wh..wh.plnk/1.2"},
		{"c, d", "c char=1:3, d hard=c", "c whiteout, d whiteout"},
		{"r/, l link=r", "l/f, .wh.l, l/g", "l/ opaque, l/g, r/ inherits, r/f"},
		{"r/, l link=r", "l/f, l/, l/g", "l/, l/g, r/ inherits, r/f"},
		{"r/, d/, d/l link=/r", "d/l/f, d/.wh..wh..opq, d/l/g", "d/ opaque inherits, d/l/, d/l/g, r/ inherits, r/f"},
		{"d/, s link=d", "t hard=s, t/f", "d/ inherits, d/f, s copy, t hard=s"},
		{"p", "p/f", "p/, p/f"},
	} {
		_, store, err := applyLayer(t, test.lowers, parse(t, test.layer))
		assert.NilError(t, err, test.layer)
		assert.Equal(t, store.String(), test.want, test.layer)
	}
}

func chainOfSymlinks(length int) string {
	var entries []string
	for i := range length {
		entries = append(entries, fmt.Sprintf("s%d link=s%d", i, i+1))
	}
	return strings.Join(entries, ", ")
}

func TestRefusals(t *testing.T) {
	for _, test := range []struct {
		lowers, layer string
		want          error
	}{
		{"", "a hard=nothing", layer.ErrDamaged},
		{"d/", "a hard=d", layer.ErrDamaged},
		{"", "a link=b, b link=a, a/f", errSymlinkLoop},
		{"", chainOfSymlinks(40) + ", s0/f", nil},
		{"", chainOfSymlinks(41) + ", s0/f", errSymlinkLoop},
		{"", chainOfSymlinks(41) + ", s20/f, s0/f", errSymlinkLoop},
		{"", "l link=.wh.x, l/f", layer.ErrUnrepresentable},
		{unknown, "a hard=lower", layer.ErrNeedsLowers},
		{unknown, ".wh..wh..opq", layer.ErrNeedsLowers},
	} {
		_, _, err := applyLayer(t, test.lowers, parse(t, test.layer))
		assert.Assert(t, errors.Is(err, test.want), "%s: %v", test.layer, err)
	}
}

func TestGuessedParents(t *testing.T) {
	for text, want := range map[string]bool{
		"f, d/, d/f": false, "d/.wh.f, d/": false, ".wh.d, d/f": false,
		"d/f": true, "d/f, d/": true, "d/.wh.f": true,
	} {
		tree, _, err := applyLayer(t, unknown, parse(t, text))
		assert.NilError(t, err)
		assert.Equal(t, tree.GuessedParents(), want, text)
	}
}

// wanderingSymlinks leads from s0 to s40 by 65,000 steps.
func wanderingSymlinks(t *testing.T) []*layer.Entry {
	detour := strings.Repeat("a/", 810) + strings.Repeat("../", 810)
	return parse(t, strings.ReplaceAll(chainOfSymlinks(40), "link=", "link="+detour))
}

func TestSymlinksAreFollowedOnce(t *testing.T) {
	tree := newTree(t, Discard{}, nil)
	assert.NilError(t, addAll(tree, wanderingSymlinks(t)))
	for i := range 1000 {
		assert.NilError(t, addAll(tree, parse(t, fmt.Sprintf("s%d/f%d", i%2, i))))
	}
	assert.Assert(t, tree.resolver.steps < 70_000, tree.resolver.steps)
}

func TestEverChangingSymlinksAreRefused(t *testing.T) {
	tree := newTree(t, Discard{}, nil)
	assert.NilError(t, addAll(tree, wanderingSymlinks(t)))
	err := addAll(tree, slices.Repeat(parse(t, "s39 link=s40, s0/f"), 100))
	assert.ErrorIs(t, err, layer.ErrLimit)
}

func TestFinishNoticesTheContext(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	store := fakeStore{}
	tree := newTree(t, store, newLower(t, "a, b"))
	tree.ctx = ctx
	assert.NilError(t, addAll(tree, parse(t, ".wh.a, .wh.b")))
	cancel()
	assert.ErrorIs(t, tree.Finish(), context.Canceled)
	assert.Equal(t, len(store), 0)
}

func liveBytes() int64 {
	var stats runtime.MemStats
	runtime.GC()
	runtime.ReadMemStats(&stats)
	return int64(stats.HeapAlloc)
}

func TestIndexBytesBoundsTheMemory(t *testing.T) {
	const limit = 16 << 20
	deep := strings.Repeat("/a", 500)
	for name, entry := range map[string]func(i int) *layer.Entry{
		"files":    func(i int) *layer.Entry { return &layer.Entry{Path: fmt.Sprint(i), Type: layer.TypeFile} },
		"symlinks": func(i int) *layer.Entry { return &layer.Entry{Path: fmt.Sprint(i), Type: layer.TypeSymlink, Link: "x"} },
		"implied":  func(i int) *layer.Entry { return &layer.Entry{Path: fmt.Sprint(i, deep), Kind: layer.Whiteout} },
		"indirect": func(i int) *layer.Entry { return &layer.Entry{Path: fmt.Sprint("l/", i), Kind: layer.Whiteout} },
	} {
		tree := newTree(t, Discard{}, newLower(t, "d/, l link=d"))
		tree.opts.Budget.Limits.IndexBytes = limit
		before := liveBytes()
		var err error
		for i := 0; err == nil; i++ {
			err = tree.Add(entry(i))
		}
		assert.ErrorContains(t, err, "IndexBytes")
		taken := liveBytes() - before
		assert.Assert(t, taken < limit*11/10, "%s take %d bytes", name, taken)
		runtime.KeepAlive(tree)
	}
}

func TestChildrenAreFoundInAnyOrderAndNumber(t *testing.T) {
	for _, count := range []int{1, longestSearch, longestSearch + 1, 3 * longestSearch} {
		ascending := make([]string, count)
		for i := range ascending {
			ascending[i] = fmt.Sprintf("%04d", i)
		}
		descending := slices.Clone(ascending)
		slices.Reverse(descending)
		oneEarly := slices.Concat(ascending[count-1:], ascending[:count-1])
		for _, names := range [][]string{ascending, descending, oneEarly} {
			tree := newTree(t, fakeStore{}, nil)
			made := map[string]*Node{}
			for _, name := range names {
				assert.Assert(t, tree.root.findChild(name) == nil, name)
				n, err := tree.child(tree.root, name)
				assert.NilError(t, err)
				made[name] = n
				assert.Equal(t, tree.root.findChild(names[0]), made[names[0]])
			}
			for name, n := range made {
				assert.Equal(t, tree.root.findChild(name), n)
			}
			tree.forgetContents(tree.root)
			assert.Assert(t, tree.root.findChild(names[0]) == nil)
		}
	}
}

func TestARepeatedLookupDoesNotSearchTheList(t *testing.T) {
	tree := newTree(t, fakeStore{}, nil)
	for i := range longestSuccessfulSearch + 1 {
		_, err := tree.child(tree.root, fmt.Sprintf("%04d", i))
		assert.NilError(t, err)
	}
	assert.Assert(t, tree.root.details.children == nil, "sorted names need no map")
	assert.Equal(t, tree.root.findChild("0000").Name(), "0000")
	assert.Equal(t, len(tree.root.details.children), longestSuccessfulSearch+1)
}
