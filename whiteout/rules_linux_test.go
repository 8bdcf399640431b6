package whiteout_test

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"os"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"testing"

	"gotest.tools/v3/assert"

	"github.com/unionkit/unionkit/internal/layertest"
	"github.com/unionkit/unionkit/internal/record"
	"github.com/unionkit/unionkit/internal/testenv"
	"github.com/unionkit/unionkit/whiteout"
	"github.com/unionkit/unionkit/xattrscan"
)

// Layers are separated by " | ", lowest first. With anyOrder, every order of the
// top layer's entries must give the same tree.
var ruleTests = []struct {
	name, layers, want string
	anyOrder           bool
}{
	{"whiteout beside an implied directory", "d/ mode=700 x:user.a=1, d/old | .wh.d, d/new", "d/, d/new", true},
	{"marker hides an implied subdirectory's attributes", "d/ mode=700, d/s/ mode=700, d/s/old | d/.wh..wh..opq, d/s/new", "d/ mode=700, d/s/, d/s/new", true},
	{"whiteout spares the layer's own file", "f data=old | .wh.f, f data=new", "f data=new", true},
	{"whiteouts under a deleted directory are stale", "d/, d/f, k | .wh.d, d/.wh.f", "k", true},
	{"whiteout in an opaque directory", "d/, d/f, d/s/, d/s/g | d/, d/.wh..wh..opq, d/.wh.f, d/s/.wh.g", "d/", true},
	{"marker under a deleted directory makes a new one", "d/ mode=700, d/f | .wh.d, d/.wh..wh..opq", "d/", true},
	{"whiteout under a lower file", "p data=kept | p/.wh.x, p/y/.wh..wh..opq", "p data=kept", true},
	{"whiteout through a lower symlink", "real/, real/f, real/k, l link=real | l/.wh.f, l/new", "l link=real, real/, real/k, real/new", true},
	{"marker through a lower symlink", "real/ mode=700, real/f, l link=/real | l/.wh..wh..opq, l/new", "l link=/real, real/ mode=700, real/new", true},
	{"marker through a symlink to the root", "f, d/up link=.. | d/up/.wh..wh..opq, new", "new", true},
	{"whiteout through two symlinks", "real/s/f, l link=m, m link=real | l/s/.wh.f", "l link=m, m link=real, real/, real/s/", true},
	{"whiteout through a deleted symlink", "real/f, l link=real | l/.wh.f, .wh.l", "real/, real/f", true},
	{"whiteout through a symlink under a marker", "real/f, d/l link=/real | d/l/.wh.f, d/.wh..wh..opq", "d/, real/, real/f", true},
	{"whiteout through a symlink that becomes a directory", "real/f, l link=real | l/.wh.f, l/", "l/, real/, real/f", true},
	{"whiteout through a symlink that is replaced", "real/f, l link=real | l/.wh.f, l link=real", "l link=real, real/, real/f", true},
	{"whiteout through a symlink that is deleted through another", "real/f, d/l link=/real, m link=d | d/l/.wh.f, m/.wh.l", "d/, m link=d, real/, real/f", true},
	{"whiteout of the symlink that it goes through", "d/X link=. | d/X/.wh.X", "d/", true},
	{"whiteout through a symlink spares the layer's own file", "real/f data=old, l link=real | l/.wh.f, real/f data=new", "l link=real, real/, real/f data=new", true},
	{"whiteout through a symlink makes a directory opaque", "real/d/old, l link=real | l/.wh.d, real/d/new", "l link=real, real/, real/d/, real/d/new", true},
	{"whiteout in a symlink loop", "l link=l | l/.wh.f", "l link=l", true},
	{"symlink deleted through another is not followed", "to/, real/x link=/to, l link=real | l/.wh.x, l/x/f", "l link=real, real/, real/x/, real/x/f, to/", false},
	{"stale whiteout beside a new symlink", "a/, a/f, b/, b/f | a link=b, a/.wh.f", "a link=b, b/, b/f", true},
	{"whiteouts of any type", "a, b, c, d, k | .wh.a/, .wh.b link=x, .wh.c fifo, .wh.d hard=nothing", "k", true},
	{"root marker with implied directories", "d/ mode=700, d/old, f, q/ | .wh..wh..opq, d/new, q/.wh.x, r/.wh.x", "d/, d/new", true},
	{"link to a file that the layer deletes", "d/, d/a data=1 | b hard=d/a, .wh.d", "b data=1", true},
	{"link to a file under a marker", "d/ mode=700, d/a data=1, d/z | b hard=d/a, d/.wh..wh..opq", "b data=1, d/ mode=700", true},
	{"link joins all of a lower file's names", "a data=1, d/ mode=700, d/b hard=a, c hard=a, e hard=a | n hard=a, .wh.c, e data=2", "a data=1, d/ mode=700, d/b hard=a, e data=2, n hard=a", true},
	{"link keeps the old file when its target is replaced", "a data=1 | b hard=a, a data=2", "a data=2, b data=1", false},
	{"link to a lower symlink", "s link=d, d/ | t hard=s, t/f", "d/, d/f, s link=d, t hard=s", false},
	{"link through a symlinked parent", "usr/lib/f data=1, lib link=usr/lib | g hard=lib/f", "g data=1, lib link=usr/lib, usr/, usr/lib/, usr/lib/f hard=g", false},
	{"link to itself", "a data=1, a hard=a | a hard=a, .wh.a", "a data=1", false},
	{"link replaces its target's directory", "d/, d/f data=1 | d hard=d/f", "d data=1", false},
	{"directory, file, directory", "d/, d/old | d data=1, d/, d/new", "d/, d/new", false},
	{"file replaces the layer's own directory", "d/, d/s/f size=900000, d data=1", "d data=1", false},
	{"directory over a file over a directory", "d/, d/old | d data=1 | d/, d/new", "d/, d/new", false},
	{"opaque over opaque", "d/a | d/.wh..wh..opq, d/b, d/s/b | d/.wh..wh..opq, d/c, d/s/c | .wh.d, d/s/d", "d/, d/s/, d/s/d", false},
	{"directory over a file over an opaque directory", "d/.wh..wh..opq, d/old | d data=1 | d/new", "d/, d/new", false},
	{"directory over a file between two markers", "d/.wh..wh..opq, d/s/old | d/.wh..wh..opq, d/s data=1 | d/s/new", "d/, d/s/, d/s/new", false},
	{"later directory entry replaces every attribute", "d/ mode=700 x:user.a=1, d/f, d/ x:user.b=", "d/ x:user.b=, d/f", false},
	{"own file as an implied parent", "p data=1, p/f", "p/, p/f", false},
	{"deleted symlink is not followed", "real/, l link=real | .wh.l, l/f", "l/, l/f, real/", false},
	{"symlinks stay inside the root", "abs link=/, up link=../../.., abs/a, up/b", "a, abs link=/, b, up link=../../..", false},
	{"dangling symlink as a parent", "l link=x/y | l/f", "l link=x/y, x/, x/y/, x/y/f", false},
	{"dot-dot in a symlink is physical", "a/b/, s link=a/b, t link=s/.. | t/f", "a/, a/b/, a/f, s link=a/b, t link=s/..", false},
	{"implied parent deleted further down", "d/ mode=700 | .wh.d | d/f", "d/, d/f", false},
	{"implied parent under an opaque lower", "d/s/ mode=700 | d/.wh..wh..opq | d/s/f", "d/, d/s/, d/s/f", false},
	{"dot-dot inside a name", "a/../b, ./c//d/./e", "b, c/, c/d/, c/d/e", false},
	{"pseudo-link data comes only through links", ".wh..wh.plnk/1.2 data=1, .wh..wh.plnk/3.4, .wh..wh.orph/x/y, a hard=.wh..wh.plnk/1.2", "a data=1", false},
}

func TestRules(t *testing.T) {
	for _, test := range ruleTests {
		t.Run(test.name, func(t *testing.T) {
			eachFormat(t, allFormats, func(t *testing.T, parent *stack) {
				layers := strings.Split(test.layers, " | ")
				tops := layers[len(layers)-1:]
				if test.anyOrder {
					tops = rotationsAndReverse(strings.Split(tops[0], ", "))
				}
				for _, top := range tops {
					s := parent.sibling(parent.format)
					for _, layer := range layers[:len(layers)-1] {
						s.push(layer)
					}
					s.push(top)
					assert.Equal(t, s.tree().String(), test.want, top)
				}
			})
		})
	}
}

func rotationsAndReverse(entries []string) (orders []string) {
	for range 2 {
		for i := range entries {
			orders = append(orders, strings.Join(slices.Concat(entries[i:], entries[:i]), ", "))
		}
		slices.Reverse(entries)
	}
	slices.Sort(orders)
	return slices.Compact(orders)
}

func TestRefusedLayers(t *testing.T) {
	for layers, want := range map[string]error{
		"f hard=../outside":               whiteout.ErrDamaged,
		"l link=/etc, f hard=l/passwd":    whiteout.ErrDamaged,
		"d/, f hard=d":                    whiteout.ErrDamaged,
		"f hard=/":                        whiteout.ErrDamaged,
		"a | .wh.a | b hard=a":            whiteout.ErrDamaged,
		"d/f | d data=1, b hard=d/f":      whiteout.ErrDamaged,
		"d/.wh..":                         whiteout.ErrDamaged,
		"d/.wh...":                        whiteout.ErrDamaged,
		"l link=":                         whiteout.ErrDamaged,
		"a link=b, b link=a, a/f":         whiteout.ErrDamaged,
		"f pax:LIBARCHIVE.xattr.user.a=!": whiteout.ErrDamaged,
		strings.Repeat("n", 256):          whiteout.ErrUnrepresentable,
		"c char=4096:0":                   whiteout.ErrUnrepresentable,
	} {
		t.Run(strings.ReplaceAll(layers, "/", "_"), func(t *testing.T) {
			eachFormat(t, allFormats, func(t *testing.T, s *stack) {
				layers := strings.Split(layers, " | ")
				for _, layer := range layers[:len(layers)-1] {
					s.push(layer)
				}
				top := tarOf(t, layers[len(layers)-1])
				_, err := s.apply(top)
				assert.ErrorIs(t, err, want)
				names := layertest.Names(t, top)
				assert.ErrorContains(t, err, fmt.Sprintf("entry %q", names[len(names)-1]))
			})
		})
	}
}

// seeds is how many random inputs a property test tries.
func seeds(usual uint64) uint64 {
	if n, err := strconv.ParseUint(os.Getenv("UNIONKIT_SEEDS"), 10, 64); err == nil {
		return n
	}
	if testing.Short() {
		return usual / 10
	}
	return usual
}

func TestRandomLayersShowOneTree(t *testing.T) {
	testenv.NeedMount(t)
	for seed := range seeds(200) {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			r := rand.New(rand.NewPCG(seed, 1))
			flat := newStackInMemory(t, whiteout.Flat)
			var others []*stack
			for _, format := range usable(layeredFormats) {
				others = append(others, flat.sibling(format))
			}
			for range 4 {
				entries := layertest.RandomEntries(r, testenv.IsRoot())
				t.Log(strings.Join(entries, ", "))
				layer := layertest.Tar(t, entries...)
				_, flatErr := flat.apply(layer)
				for _, s := range others {
					lowers := s.lowers
					before := snapshotAll(t, lowers)
					_, err := s.apply(layer)
					assert.Equal(t, err == nil, flatErr == nil, "%v: %v; Flat: %v", s.format, err, flatErr)
					assert.Assert(t, reflect.DeepEqual(snapshotAll(t, lowers), before), "%v changed its lowers", s.format)
				}
				if flatErr != nil {
					assert.ErrorIs(t, flatErr, whiteout.ErrDamaged)
					return
				}
				want := flat.tree()
				for _, s := range others {
					assertEqualTrees(t, s.tree(), want)
				}
			}
		})
	}
}

// assertEqualTrees makes the slow comparison only to explain a failure.
func assertEqualTrees(t *testing.T, got, want layertest.Tree) {
	t.Helper()
	if !reflect.DeepEqual(got, want) {
		assert.DeepEqual(t, got, want)
	}
}

func snapshotAll(t *testing.T, dirs []string) (trees []layertest.Tree) {
	for _, dir := range dirs {
		trees = append(trees, layertest.Snapshot(t, dir))
	}
	return trees
}

// Whatever xattr a layer leaves on disk, an opaque one included, the scanner must
// have foreseen.
func TestScannerMissesNothing(t *testing.T) {
	testenv.NeedMount(t)
	parent, cleared := newStackInMemory(t, whiteout.OverlayUser), 0
	for seed := range seeds(1000) {
		entries := layertest.RandomEntries(rand.New(rand.NewPCG(seed, 2)), false)
		layer := layertest.Tar(t, entries...)
		report, _ := xattrscan.Scan(t.Context(), bytes.NewReader(layer), xattrscan.Options{})
		s := parent.sibling(whiteout.OverlayUser)
		if _, err := s.apply(layer); err != nil {
			continue
		}
		for path, file := range layertest.Snapshot(t, s.lowers[0]) {
			delete(file.Xattrs, record.UserXattr)
			for name := range file.Xattrs {
				isOpaque := name == "user.overlay.opaque"
				assert.Assert(t, isOpaque && report.Opaque || !isOpaque && report.Xattrs, "%s has %s after %q", path, name, entries)
			}
		}
		if report.CanDisableXattrs() {
			cleared++
		}
	}
	assert.Assert(t, cleared > 0, "the scanner cleared no layer")
}
