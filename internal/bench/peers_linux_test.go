package main

import (
	"bytes"
	"fmt"
	"os"
	"regexp"
	"strings"
	"testing"

	"gotest.tools/v3/assert"

	"github.com/unionkit/unionkit/internal/layertest"
	"github.com/unionkit/unionkit/internal/testenv"
	"github.com/unionkit/unionkit/overlay"
	"github.com/unionkit/unionkit/unionmount"
	"github.com/unionkit/unionkit/whiteout"
)

func TestMain(m *testing.M) { testenv.Main(m) }

var unpackers = map[string]unpacker{"unionkit": applyOurs, "containerd": inProcess("tar").apply, "moby": applyMoby}

func push(t *testing.T, dir string, unpack unpacker, layer []byte, lowers []string) []string {
	name := fmt.Sprint(dir, "/", len(lowers))
	assert.NilError(t, os.WriteFile(name+".tar", layer, 0o644))
	assert.NilError(t, unpack.into(name, name+".tar", lowers))
	return append([]string{name}, lowers...)
}

func tarOf(t *testing.T, entries string) []byte {
	return layertest.Tar(t, strings.Split(entries, ", ")...)
}

var sharedLayers = []string{
	"etc/, etc/gone, etc/kept data=1 x:user.k=v, home/ mode=700 uid=5, home/old, lib link=usr, usr/, usr/a mode=750, usr/b hard=usr/a mode=750",
	"etc/, etc/.wh.gone, home/ mode=750 uid=6, home/.wh..wh..opq, home/new",
	"etc/, etc/gone data=back, usr/, usr/.wh.a",
}

const sharedTree = "etc/, etc/gone data=back, etc/kept data=1 x:user.k=v, home/ mode=750 uid=6, home/new, lib link=usr, usr/, usr/b mode=750"

// A host can switch in either direction, at any layer, without pulling again.
func TestLayerDirectoriesAreInterchangeable(t *testing.T) {
	testenv.NeedRoot(t)
	for _, order := range []string{"PPU", "UUP", "PUP", "UPU"} {
		for _, peer := range []string{"containerd", "moby"} {
			t.Run(order+" "+peer, func(t *testing.T) {
				dir := testenv.TempDir(t)
				var lowers []string
				for i, entries := range sharedLayers {
					lowers = push(t, dir, unpackers[map[byte]string{'U': "unionkit", 'P': peer}[order[i]]], tarOf(t, entries), lowers)
				}
				stack, target, err := newContainer(dir+"/container", lowers)
				assert.NilError(t, err)
				for _, mountIt := range []func(overlay.Stack, string) error{mountContainerd, mountOurs} {
					assert.NilError(t, mountIt(stack, target))
					assert.Equal(t, layertest.Snapshot(t, target).String(), sharedTree)
					assert.NilError(t, unionmount.Unmount(ctx, target, unionmount.UnmountOptions{}))
				}
			})
		}
	}
}

func mountOurs(s overlay.Stack, target string) error { return s.Mount(ctx, target) }

func mergedTree(t *testing.T, dir string, lowers []string) string {
	target := dir + "/merged"
	assert.NilError(t, os.Mkdir(target, 0o755))
	assert.NilError(t, overlay.Stack{Lowers: lowers}.Mount(ctx, target))
	return layertest.Snapshot(t, target).String()
}

// These entries make Apply look into the lowers, and so read the peers' marks.
func TestApplyReadsPeersLowers(t *testing.T) {
	testenv.NeedRoot(t)
	for name, unpack := range unpackers {
		dir := testenv.TempDir(t)
		var lowers []string
		for _, entries := range sharedLayers[:2] {
			lowers = push(t, dir, unpack, tarOf(t, entries), lowers)
		}
		for _, deleted := range []string{"etc/gone", "home/old"} {
			_, err := whiteout.Apply(ctx, dir+"/refused", bytes.NewReader(tarOf(t, "h hard="+deleted)), whiteout.ApplyOptions{SharedStore: true, Format: whiteout.Overlay, Lowers: lowers})
			assert.ErrorIs(t, err, os.ErrNotExist, name)
		}
		lowers = push(t, dir, applyOurs, tarOf(t, ".wh.etc, home/more, lib/c hard=usr/a"), lowers)
		assert.Equal(t, mergedTree(t, dir, lowers), "home/ mode=750 uid=6, home/more, home/new, lib link=usr, usr/, usr/a mode=750, usr/b hard=usr/a, usr/c hard=usr/a", name)
	}
}

func TestPeersReadOurDiffsOfTheirLayers(t *testing.T) {
	testenv.NeedRoot(t)
	for name, unpack := range unpackers {
		first, second := testenv.TempDir(t), testenv.TempDir(t)
		var originals, copies []string
		for i, entries := range sharedLayers {
			originals = push(t, first, unpack, tarOf(t, entries), originals)
			var layer bytes.Buffer
			_, err := whiteout.Diff(ctx, &layer, originals[0], whiteout.DiffOptions{Format: whiteout.Overlay, Lowers: originals[1:], Compression: whiteout.Compression(i)})
			assert.NilError(t, err)
			copies = push(t, second, unpack, layer.Bytes(), copies)
		}
		assert.Equal(t, mergedTree(t, second, copies), sharedTree, name)
	}
}

func TestContestRefusesDifferentResults(t *testing.T) {
	b := &bench{config: &config{small: true, only: regexp.MustCompile("")}}
	answer := func(result string) contender {
		return contender{result, func(t *trial) error { t.result = result; return nil }}
	}
	assert.ErrorContains(t, b.contest("work", 2, answer("a"), answer("b")), `we produced "a"`)
}
