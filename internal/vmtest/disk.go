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

// The guest writes the tests' output to its second serial port and the verdict
// to its third, so that neither mixes with the kernel log on the first.
const (
	scriptStart = `/bin/busybox --install -s /bin
rm /bin/tar # tests that ask for tar mean GNU's
export PATH=/bin HOME=/root TMPDIR=/tmp
mkdir -p /proc /sys /dev /tmp /root /run /var/tmp
chmod 755 /; chmod 1777 /tmp /var/tmp
mount -t proc proc /proc; mount -t sysfs sysfs /sys; mount -t devtmpfs dev /dev
mkdir /dev/shm; mount -t tmpfs shm /dev/shm
chmod 666 /dev/fuse
exec </dev/null >/dev/ttyS1 2>&1
stty raw -echo <&1
echo "Linux $(uname -r)"
verdict=pass
check() {
	name=$1 start=$(date +%s); cd "$2"; shift 2
	if ./package.test "$@"; then result=ok; else result=FAIL verdict=fail; fi
	printf '%s\t%s\t%ss\n' $result "$name" $(($(date +%s) - start))
}
`
	scriptEnd = `stty raw <&1 # waits for the output to drain
echo $verdict >/dev/ttyS2
reboot -nf
`
)

// makeDisk builds the guest's root filesystem. Packages keep the paths that they
// have on the host, so that tests find each other's testdata.
func makeDisk(ctx context.Context, image, busybox string, c config) error {
	root := image + ".d"
	if err := copyTree(ctx, busybox, filepath.Join(root, "bin/busybox")); err != nil {
		return err
	}
	packages, err := listPackages(ctx, c.packages)
	if err != nil {
		return err
	}
	script := scriptStart
	if words, ok := os.LookupEnv("UNIONKIT_MAY_SKIP"); ok {
		script += "export " + quote("UNIONKIT_MAY_SKIP="+words) + "\n"
	}
	copied := make(map[string]bool)
	for _, p := range packages {
		build := goCommand(ctx, "test", p.name, "-c", "-o", filepath.Join(root, p.dir, "package.test"))
		if c.race {
			build.Args = append(build.Args, "-race", "-ldflags=-linkmode=external -extldflags=-static")
			build.Env = append(build.Env, "CGO_ENABLED=1")
		}
		if _, err := output(build); err != nil {
			return err
		}
		if !copied[p.moduleDir] {
			copied[p.moduleDir] = true
			if err := copyTestFiles(ctx, p.moduleDir, root); err != nil {
				return err
			}
		}
		script += "check " + quote(p.name, p.dir) + " " + quote(c.testFlags...) + "\n"
	}
	if err := os.WriteFile(filepath.Join(root, "run-tests"), []byte(script+scriptEnd), 0o644); err != nil {
		return err
	}
	mkfs, err := exec.LookPath("mkfs.ext4")
	if err != nil {
		mkfs = "/sbin/mkfs.ext4" // not on an ordinary user's PATH
	}
	_, err = output(exec.CommandContext(ctx, mkfs, "-q", "-F", "-d", root, image, "4G"))
	return err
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
		if fields := strings.Split(line, "\t"); len(fields) == 3 {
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

// quote spells words for the guest's shell.
func quote(words ...string) string {
	quoted := make([]string, len(words))
	for i, word := range words {
		quoted[i] = "'" + strings.ReplaceAll(word, "'", `'\''`) + "'"
	}
	return strings.Join(quoted, " ")
}
