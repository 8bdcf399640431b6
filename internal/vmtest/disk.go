package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
)

// makeDisk builds the guest's root filesystem.
func makeDisk(ctx context.Context, image, busybox string, c config) error {
	root := image + ".d"
	if err := copyTree(ctx, busybox, filepath.Join(root, "bin/busybox")); err != nil {
		return err
	}
	for _, name := range c.programs {
		if err := copyProgram(ctx, name, root); err != nil {
			return err
		}
	}
	if c.selinuxPolicy != "" {
		// Version 31 is one that every kernel since 4.13 reads.
		compile := exec.CommandContext(ctx, "secilc", "-c", "31", "-o", root+policyPath, "-f", os.DevNull, c.selinuxPolicy)
		if _, err := output(compile); err != nil {
			return err
		}
	}
	packages, err := listPackages(ctx, c.packages)
	if err != nil {
		return err
	}
	if err := buildTests(ctx, packages, root, c); err != nil {
		return err
	}
	if err := os.WriteFile(filepath.Join(root, "run-tests"), []byte(testScript(packages, c)), 0o644); err != nil {
		return err
	}
	mkfs, err := exec.LookPath("mkfs.ext4")
	if err != nil {
		mkfs = "/sbin/mkfs.ext4" // not on an ordinary user's PATH
	}
	_, err = output(exec.CommandContext(ctx, mkfs, "-q", "-F", "-d", root, image, "4G"))
	return err
}

// buildTests puts each package's test binary under root. Packages keep the paths
// that they have on the host, so that tests find each other's testdata.
func buildTests(ctx context.Context, packages []testPackage, root string, c config) error {
	copied := make(map[string]bool)
	for _, p := range packages {
		build := goCommand(ctx, "test", p.name, "-c", "-vet=off", "-o", filepath.Join(root, p.dir, "package.test"))
		if c.race {
			build.Args = append(build.Args, "-race")
		}
		if c.race || c.cgo {
			build.Args = append(build.Args, "-ldflags=-linkmode=external -extldflags=-static")
			build.Env = append(build.Env, "CGO_ENABLED=1")
		}
		if _, err := output(build); err != nil {
			return err
		}
		if copied[p.moduleDir] {
			continue
		}
		copied[p.moduleDir] = true
		if err := copyTestFiles(ctx, p.moduleDir, root); err != nil {
			return err
		}
	}
	return nil
}

// copyProgram copies a program of the host, and the libraries that ldd lists for it.
func copyProgram(ctx context.Context, name, root string) error {
	path, err := exec.LookPath(name)
	if err != nil {
		return err
	}
	if err := copyTree(ctx, path, filepath.Join(root, "usr/bin", filepath.Base(name))); err != nil {
		return err
	}
	libraries, err := output(exec.CommandContext(ctx, "ldd", path))
	if err != nil {
		return err
	}
	for _, word := range strings.Fields(string(libraries)) {
		if !filepath.IsAbs(word) {
			continue
		}
		if err := copyTree(ctx, word, filepath.Join(root, word)); err != nil {
			return err
		}
	}
	return nil
}

type testPackage struct{ name, dir, moduleDir string }

func listPackages(ctx context.Context, patterns []string) ([]testPackage, error) {
	const format = "{{if or .TestGoFiles .XTestGoFiles}}{{.ImportPath}}\t{{.Dir}}\t{{.Module.Dir}}{{end}}"
	list, err := output(goCommand(ctx, append([]string{"list", "-f", format, "--"}, patterns...)...))
	if err != nil {
		return nil, err
	}
	var packages []testPackage
	for line := range strings.SplitSeq(string(list), "\n") {
		fields := strings.Split(line, "\t")
		if len(fields) == 3 {
			packages = append(packages, testPackage{fields[0], fields[1], fields[2]})
		}
	}
	if len(packages) == 0 {
		return nil, errors.New("none of the packages has tests")
	}
	return packages, nil
}

func goCommand(ctx context.Context, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, "go", args...)
	cmd.Env = append(os.Environ(), "GOOS=linux", "GOARCH=amd64", "CGO_ENABLED=0")
	return cmd
}

// copyTestFiles copies testdata, and the sources that failed assertions quote.
func copyTestFiles(ctx context.Context, moduleDir, root string) error {
	return filepath.WalkDir(moduleDir, func(path string, entry fs.DirEntry, err error) error {
		if err != nil || entry.Name() != "testdata" && !strings.HasSuffix(path, "_test.go") {
			return err
		}
		if err := copyTree(ctx, path, filepath.Join(root, path)); err != nil || !entry.IsDir() {
			return err
		}
		return fs.SkipDir
	})
}

func copyTree(ctx context.Context, from, to string) error {
	if err := os.MkdirAll(filepath.Dir(to), 0o755); err != nil {
		return err
	}
	_, err := output(exec.CommandContext(ctx, "cp", "-RH", "--", from, to))
	return err
}

// output is cmd.Output with what the command said on stderr in the error.
func output(cmd *exec.Cmd) ([]byte, error) {
	var stderr bytes.Buffer
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	if err != nil {
		return nil, fmt.Errorf("%s: %w\n%s", cmd, err, &stderr)
	}
	return out, nil
}
