package release

import (
	"flag"
	"fmt"
	"go/importer"
	"go/token"
	"go/types"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"gotest.tools/v3/assert"
)

const (
	module  = "github.com/unionkit/unionkit"
	root    = "../.."
	listing = root + "/api.txt"
)

var (
	packages = []string{"aufs", "overlay", "procmounts", "unionmount", "whiteout", "xattrscan"}
	extend   = flag.Bool("extend", false, "rewrite api.txt")
)

func goList(t *testing.T, args ...string) []string {
	cmd := exec.Command("go", append([]string{"list"}, args...)...)
	cmd.Dir, cmd.Stderr = root, os.Stderr
	out, err := cmd.Output()
	assert.NilError(t, err)
	return strings.Split(strings.TrimSpace(string(out)), "\n")
}

func TestAPIIsListed(t *testing.T) {
	text, err := os.ReadFile(listing)
	assert.NilError(t, err)
	listed := strings.FieldsFunc(string(text), func(c rune) bool { return c == '\n' })
	current := slices.Sorted(slices.Values(append(exportedAPI(t), commandFlags(t)...)))
	if *extend {
		assert.NilError(t, os.WriteFile(listing, []byte(strings.Join(current, "\n")+"\n"), 0o644))
		return
	}
	for _, line := range listed {
		assert.Check(t, slices.Contains(current, line), "gone or changed; rewrite api.txt with -extend: %s", line)
	}
	for _, line := range current {
		assert.Check(t, slices.Contains(listed, line), "not in api.txt; add it with -extend: %s", line)
	}
}

func commandFlags(t *testing.T) (lines []string) {
	mains, err := filepath.Glob(root + "/examples/*/main.go")
	assert.NilError(t, err)
	for _, main := range mains {
		source, err := os.ReadFile(main)
		assert.NilError(t, err)
		for _, match := range regexp.MustCompile(`flags?\.(\w+)Var\(&[\w.]+, "([\w-]+)"`).FindAllStringSubmatch(string(source), -1) {
			lines = append(lines, fmt.Sprintf("examples/%s: flag -%s %s", filepath.Base(filepath.Dir(main)), match[2], strings.ToLower(match[1])))
		}
	}
	return lines
}

func exportedAPI(t *testing.T) (lines []string) {
	compiled := map[string]string{}
	for _, name := range packages {
		for _, line := range goList(t, "-export", "-deps", "-f", "{{.ImportPath}} {{.Export}}", "./"+name) {
			path, file, _ := strings.Cut(line, " ")
			compiled[path] = file
		}
	}
	loader := importer.ForCompiler(token.NewFileSet(), "gc", func(path string) (io.ReadCloser, error) { return os.Open(compiled[path]) })
	for _, name := range packages {
		pkg, err := loader.Import(module + "/" + name)
		assert.NilError(t, err)
		shorten := localNames(pkg)
		for _, objectName := range pkg.Scope().Names() {
			object := pkg.Scope().Lookup(objectName)
			if !object.Exported() {
				continue
			}
			for _, line := range describe(object) {
				line = shorten.Replace(line)
				assert.Check(t, !strings.Contains(line, "internal/") && !strings.Contains(line, "pkg/errors"), line)
				lines = append(lines, name+": "+line)
			}
		}
	}
	return lines
}

// localNames rewrites types as the package's own source spells them, aliases included.
func localNames(pkg *types.Package) *strings.Replacer {
	var pairs []string
	for _, name := range slices.Backward(pkg.Scope().Names()) { // a longer name before its prefix
		alias, isAlias := pkg.Scope().Lookup(name).Type().(*types.Alias)
		if isAlias && strings.HasPrefix(types.Unalias(alias).String(), module+"/internal/") {
			pairs = append(pairs, types.Unalias(alias).String(), alias.Obj().Name())
		}
	}
	return strings.NewReplacer(append(pairs, pkg.Path()+".", "", module+"/", "")...)
}

// describe returns a line for each thing about object that a caller can rely on.
func describe(object types.Object) []string {
	name := object.Name()
	switch object := object.(type) {
	case *types.Const:
		return []string{fmt.Sprintf("const %s %s = %s", name, object.Type(), object.Val())}
	case *types.Func:
		return []string{"func " + name + signature(object)}
	case *types.Var:
		return []string{fmt.Sprintf("var %s %s", name, object.Type())}
	}
	named, ok := types.Unalias(object.Type()).(*types.Named)
	if !ok || !isWithin(named.Obj().Pkg().Path(), module) {
		return []string{fmt.Sprintf("type %s = %s", name, types.Unalias(object.Type()))}
	}
	lines := describeType(name, named.Underlying())
	for method := range named.Methods() {
		if method.Exported() {
			lines = append(lines, fmt.Sprintf("method (%s) %s%s", method.Signature().Recv().Type(), method.Name(), signature(method)))
		}
	}
	return lines
}

func describeType(name string, underlying types.Type) (lines []string) {
	switch underlying := underlying.(type) {
	case *types.Struct:
		for field := range underlying.Fields() {
			if field.Exported() {
				lines = append(lines, fmt.Sprintf("field %s.%s %s", name, field.Name(), field.Type()))
			}
		}
		return append(lines, "type "+name+" struct")
	case *types.Interface: // on one line, since a new method is a break too
		for method := range underlying.Methods() {
			lines = append(lines, method.Name()+signature(method))
		}
		return []string{fmt.Sprintf("type %s interface { %s }", name, strings.Join(lines, "; "))}
	}
	return []string{fmt.Sprintf("type %s %s", name, underlying)}
}

// signature leaves out the names of parameters, which are free to change.
func signature(f *types.Func) string {
	unnamed := func(tuple *types.Tuple) *types.Tuple {
		var vars []*types.Var
		for v := range tuple.Variables() {
			vars = append(vars, types.NewParam(token.NoPos, nil, "", v.Type()))
		}
		return types.NewTuple(vars...)
	}
	s := f.Signature()
	return strings.TrimPrefix(types.NewSignatureType(nil, nil, nil, unnamed(s.Params()), unnamed(s.Results()), s.Variadic()).String(), "func")
}
