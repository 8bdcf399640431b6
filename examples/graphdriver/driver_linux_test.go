package graphdriver

import (
	"fmt"
	"testing"

	moby "github.com/docker/docker/daemon/graphdriver"
	"github.com/docker/docker/daemon/graphdriver/graphtest"
	"gotest.tools/v3/assert"

	"github.com/unionkit/unionkit/internal/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

func TestOverlay(t *testing.T) { runMobySuite(t, Overlay, "overlay", 128, 500) }

// A default aufs takes 127 branches, and the suite adds a base layer.
func TestAUFS(t *testing.T) { runMobySuite(t, AUFS, "aufs", 126) }

func runMobySuite(t *testing.T, name, need string, depths ...int) {
	testenv.NeedRoot(t)
	t.Setenv("TMPDIR", testenv.TempDir(t))
	// The suite would skip by itself, unaccounted for.
	d, err := moby.New(name, moby.Options{Root: testenv.TempDir(t)})
	if moby.IsDriverNotSupported(err) {
		testenv.Skip(t, need, err.Error())
	}
	assert.NilError(t, err)
	assert.NilError(t, d.Cleanup())

	t.Run("CreateEmpty", func(t *testing.T) { graphtest.DriverTestCreateEmpty(t, name) })
	t.Run("CreateBase", func(t *testing.T) { graphtest.DriverTestCreateBase(t, name) })
	t.Run("CreateSnap", func(t *testing.T) { graphtest.DriverTestCreateSnap(t, name) })
	for _, depth := range depths {
		t.Run(fmt.Sprint("DeepLayerRead", depth), func(t *testing.T) { graphtest.DriverTestDeepLayerRead(t, depth, name) })
	}
	t.Run("DiffApply", func(t *testing.T) { graphtest.DriverTestDiffApply(t, 250, name) })
	t.Run("Changes", func(t *testing.T) { graphtest.DriverTestChanges(t, name) })
}
