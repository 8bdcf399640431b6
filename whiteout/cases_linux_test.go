package whiteout_test

import (
	"maps"
	"slices"
	"strings"
	"testing"

	"gotest.tools/v3/assert"

	"github.com/unionkit/unionkit/internal/layertest"
	"github.com/unionkit/unionkit/internal/testenv"
	"github.com/unionkit/unionkit/whiteout"
)

func TestLayerCases(t *testing.T) {
	for _, c := range layertest.Cases(t) {
		t.Run(c.Name, func(t *testing.T) {
			eachFormat(t, allFormats, func(t *testing.T, s *stack) { checkCase(t, s, c) })
		})
	}
}

func TestLayerCasesInUserNamespace(t *testing.T) {
	if !testenv.InUserNS(t) {
		return
	}
	for _, c := range layertest.Cases(t) {
		t.Run(c.Name, func(t *testing.T) {
			eachFormat(t, usable(allFormats), func(t *testing.T, s *stack) { checkCase(t, s, c) })
		})
	}
}

func isRefusedBy(c layertest.Case, format whiteout.Format) bool {
	return slices.Contains(c.RefusedBy, strings.TrimSuffix(strings.ToLower(format.String()), "user"))
}

func checkCase(t *testing.T, s *stack, c layertest.Case) {
	s.ownRoot = true
	if !testenv.IsRoot() {
		s.opts.AllowLoss = anyLoss
	}
	var losses []whiteout.Loss
	for i, layer := range c.Layers {
		before := layertest.Snapshot(t, s.dir)
		result, err := s.apply(layer)
		switch {
		case c.Error != nil && c.Error.Layer == i:
			assert.ErrorIs(t, err, whiteout.ErrDamaged)
		case err != nil && isRefusedBy(c, s.format):
			assert.ErrorIs(t, err, whiteout.ErrUnrepresentable)
		default:
			assert.NilError(t, err)
			losses = append(losses, result.Losses...)
			continue
		}
		if s.format != whiteout.Flat {
			after := layertest.Snapshot(t, s.dir)
			after["."] = before["."]
			assert.DeepEqual(t, after, before)
		}
		return
	}
	lostDevice := slices.ContainsFunc(losses, func(loss whiteout.Loss) bool { return loss.Kind == whiteout.LossDevices })
	assert.Assert(t, c.Error == nil && (!isRefusedBy(c, s.format) || lostDevice), "the stack was not refused")
	s.tree().Check(t, expectedAfter(t, c, s.format, losses))
}

// expectedAfter takes out of a case's tree exactly what was reported lost.
func expectedAfter(t *testing.T, c layertest.Case, format whiteout.Format, losses []whiteout.Loss) map[string]layertest.Expected {
	tree := maps.Clone(c.Tree)
	drop := func(path, xattr string) {
		if e, ok := tree[path]; ok {
			e.Xattrs = maps.Clone(e.Xattrs)
			delete(e.Xattrs, xattr)
			tree[path] = e
		}
	}
	for _, loss := range losses {
		switch loss.Kind {
		case whiteout.LossOwners:
			for path, e := range tree {
				if path == loss.Path || e.SameInode != nil && *e.SameInode == loss.Path {
					e.UID, e.GID = nil, nil
					tree[path] = e
				}
			}
		case whiteout.LossDevices:
			delete(tree, loss.Path)
		case whiteout.LossXattrs:
			drop(loss.Path, loss.Xattr)
			if e := tree[loss.Path]; loss.Xattr == "system.posix_acl_access" { // which sets the mode too
				e.Mode = nil
				tree[loss.Path] = e
			}
		}
	}
	if format == whiteout.Overlay && !kernelAtLeast(t, "6.7") { // which first shows escaped xattrs
		for path := range tree {
			drop(path, "trusted.overlay.opaque")
		}
	}
	return tree
}

// Without lowers a stack must come out right, or say that it may not have.
func TestLayerCasesUnpackedInParallel(t *testing.T) {
	testenv.NeedRoot(t)
	needsLowers := []string{"hardlink-to-lower-layer", "opaque-at-root"}
	guesses := []string{
		"children-before-parents", "hardlinks-in-one-layer", "implied-parent-is-lower-file", "implied-parent-is-lower-symlink",
		"implied-parents-keep-lower-attributes", "implied-parents-new", "whiteout-through-lower-symlink",
	}
	for _, c := range layertest.Cases(t) {
		if c.Error != nil || c.RefusedBy != nil {
			continue
		}
		t.Run(c.Name, func(t *testing.T) {
			eachFormat(t, layeredFormats, func(t *testing.T, s *stack) {
				s.blind = true
				guessed := false
				for _, layer := range c.Layers {
					result, err := s.apply(layer)
					if err != nil && slices.Contains(needsLowers, c.Name) {
						assert.ErrorIs(t, err, whiteout.ErrNeedsLowers)
						return
					}
					assert.NilError(t, err)
					guessed = guessed || result.GuessedParents
				}
				assert.Assert(t, !slices.Contains(needsLowers, c.Name))
				assert.Equal(t, guessed, slices.Contains(guesses, c.Name))
				if !guessed {
					s.tree().Check(t, expectedAfter(t, c, s.format, nil))
				}
			})
		})
	}
}
