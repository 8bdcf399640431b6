package release

import (
	"slices"
	"strings"
	"testing"

	"gotest.tools/v3/assert"
)

func TestImports(t *testing.T) {
	layersWing := []string{"compress", "archive/", module + "/whiteout", module + "/xattrscan", module + "/internal/layer"}
	mountsWing := []string{"moby/sys", module + "/procmounts", module + "/unionmount", module + "/overlay", module + "/aufs"}
	for name, forbidden := range map[string][]string{
		"procmounts": layersWing, "unionmount": layersWing, "overlay": layersWing, "aufs": layersWing,
		"whiteout": mountsWing, "xattrscan": mountsWing,
	} {
		for _, dependency := range goList(t, "-deps", "./"+name) {
			for _, part := range append(forbidden, "gotest.tools", module+"/internal/testenv") {
				assert.Check(t, !strings.Contains(dependency, part), "%s links %s", name, dependency)
			}
		}
	}
}

func TestLinkedModules(t *testing.T) {
	args := []string{"-deps", "-f", "{{with .Module}}{{.Path}}{{end}}"}
	for _, name := range packages {
		args = append(args, "./"+name)
	}
	for _, linked := range goList(t, args...) {
		assert.Check(t, slices.Contains([]string{
			module, "golang.org/x/sys", "github.com/moby/sys/mount", "github.com/moby/sys/mountinfo",
			"github.com/pkg/errors", "github.com/klauspost/compress",
		}, linked), linked)
	}
}
