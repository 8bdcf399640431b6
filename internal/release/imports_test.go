package release

import (
	"go/ast"
	"go/parser"
	"go/token"
	"regexp"
	"slices"
	"strings"
	"testing"

	"gotest.tools/v3/assert"
)

// These tests hold the packages to the layout that docs/architecture.md draws.

var (
	mountPackages = inModule("procmounts", "unionmount", "overlay", "aufs", "internal/aufsctl")
	layerPackages = inModule("whiteout", "xattrscan", "internal/layer", "internal/compress", "internal/tarstream",
		"internal/tree", "internal/view", "internal/pack", "internal/unpack", "internal/recipe", "internal/promote")
	testPackages = append(inModule("internal/testenv", "internal/layertest"), "gotest.tools", "testing")
	codecs       = []string{"archive", "compress", "github.com/klauspost/compress"}
)

func inModule(dirs ...string) (paths []string) {
	for _, dir := range dirs {
		paths = append(paths, module+"/"+dir)
	}
	return paths
}

// isWithin reports whether the package is one of the trees, or below one.
func isWithin(path string, trees ...string) bool {
	return slices.ContainsFunc(trees, func(tree string) bool { return strings.HasPrefix(path+"/", tree+"/") })
}

func TestImportsPointDown(t *testing.T) {
	notForMounts := slices.Concat(layerPackages, codecs)
	notForLayers := append([]string{"github.com/moby/sys/mount"}, mountPackages...)
	for pattern, forbidden := range map[string][]string{
		"./overlay":           slices.Concat(notForMounts, inModule("aufs")),
		"./aufs":              slices.Concat(notForMounts, inModule("overlay")),
		"./unionmount":        slices.Concat(notForMounts, inModule("overlay", "aufs")),
		"./procmounts":        slices.Concat(notForMounts, inModule("overlay", "aufs", "unionmount")),
		"./whiteout":          slices.Concat(notForLayers, inModule("xattrscan")),
		"./xattrscan":         slices.Concat(notForLayers, inModule("whiteout")),
		"./internal/mountsys": slices.Concat(mountPackages, notForMounts),
		"./internal/record":   slices.Concat(mountPackages, notForMounts),
		"./internal/dirfd":    slices.Concat(mountPackages, notForMounts),
	} {
		for _, dependency := range goList(t, "-deps", pattern) {
			assert.Check(t, !isWithin(dependency, forbidden...), "%s links %s", pattern, dependency)
			assert.Check(t, !isWithin(dependency, testPackages...), "%s links %s", pattern, dependency)
		}
	}
}

// On an old kernel that has just booted, crypto/rand can block for minutes.
func TestMountingNeverWaitsForEntropy(t *testing.T) {
	assert.Assert(t, !slices.Contains(goList(t, "-deps", "./overlay", "./aufs"), "crypto/rand"))
}

func TestVocabularyImportsNoOtherLayerPackage(t *testing.T) {
	const vocabulary = module + "/internal/layer"
	for _, dependency := range goList(t, "-deps", vocabulary) {
		assert.Check(t, dependency == vocabulary || !isWithin(dependency, module), "package layer links %s", dependency)
	}
}

// The rules are tested by tables on every system, so neither their package nor
// any of ours that it imports may reach the kernel. Errnos and mode bits are fine.
func TestRulesMakeNoSystemCalls(t *testing.T) {
	const rules = "./internal/tree"
	const oursOnly = `{{if and .Module .Module.Main}}`
	for _, imported := range goList(t, "-deps", "-f", oursOnly+`{{join .Imports "\n"}}{{end}}`, rules) {
		reachesKernel := isWithin(imported, "os", "net", "io/ioutil", "golang.org/x/sys", module+"/internal/dirfd")
		assert.Check(t, !reachesKernel, "%s depends on an import of %s", rules, imported)
	}

	constant := regexp.MustCompile(`^(Errno|[A-Z][A-Z0-9_]+)$`)
	files := goList(t, "-deps", "-f", oursOnly+`{{range .GoFiles}}{{$.Dir}}/{{.}}{{"\n"}}{{end}}{{end}}`, rules)
	for _, file := range files {
		for _, name := range namesUsed(t, file, "syscall") {
			assert.Check(t, constant.MatchString(name), "%s uses syscall.%s", file, name)
		}
	}
}

// namesUsed returns the names that a source file takes from a package.
func namesUsed(t *testing.T, file, packageName string) (names []string) {
	syntax, err := parser.ParseFile(token.NewFileSet(), file, nil, parser.SkipObjectResolution)
	assert.NilError(t, err)
	for node := range ast.Preorder(syntax) {
		selector, isSelector := node.(*ast.SelectorExpr)
		if !isSelector {
			continue
		}
		qualifier, isName := selector.X.(*ast.Ident)
		if isName && qualifier.Name == packageName {
			names = append(names, selector.Sel.Name)
		}
	}
	return names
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

func TestOnlyTheSixPackagesArePublic(t *testing.T) {
	for _, path := range goList(t, "./...") {
		known := slices.Contains(inModule(packages...), path) || isWithin(path, inModule("internal", "examples")...)
		assert.Check(t, known, "%s can be imported, and api.txt does not cover it", path)
	}
}
