// Bench runs unionkit and its peers interleaved in one process, checks that they
// produce the same result, and prints medians and ratios. It needs root, GNU tar,
// igzip, pigz, zstd, mkfs.ext4 and mkfs.xfs. Unless -small is given, making the layers needs
// debootstrap and Debian's libllvm14 and libllvm15.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"runtime/pprof"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

type config struct {
	small       bool
	rounds      int
	only        *regexp.Regexp
	filesystems []string
	debian      string
	cache       string
}

var ctx = context.Background()

func main() {
	if len(os.Args) > 1 && os.Args[1] == memoryCommand {
		check(runForMemory(os.Args[2:]))
		return
	}
	var c config
	flag.BoolVar(&c.small, "small", false, "run once on tiny inputs, to see that everything works")
	flag.IntVar(&c.rounds, "rounds", 3, "rounds of the long benchmarks; the short ones run more")
	flag.StringVar(&c.debian, "debian", "", "a debootstrap root to use instead of making one")
	flag.StringVar(&c.cache, "cache", "", "keep the layers in this `directory` for later runs")
	only := flag.String("only", "", "run the benchmarks whose names match this `regexp`")
	filesystems := flag.String("fs", "", "run everything on these filesystems (tmpfs,ext4,xfs), and not each benchmark on its usual one")
	profile := flag.String("cpuprofile", "", "write a profile to this `file`; read it with pprof -tagfocus=contender=unionkit")
	flag.Parse()
	c.filesystems = strings.FieldsFunc(*filesystems, func(r rune) bool { return r == ',' })
	var err error
	c.only, err = regexp.Compile(*only)
	check(err)
	if os.Geteuid() != 0 || c.rounds < 1 {
		check(errors.New("it takes root, and at least one round"))
	}
	check(enterMountNamespace())
	if *profile == "" {
		check(run(&c))
		return
	}
	check(withOutput(*profile, func(out *os.File) error {
		defer pprof.StopCPUProfile()
		return errors.Join(pprof.StartCPUProfile(out), run(&c))
	}))
}

// enterMountNamespace replaces the process with one that has private mounts.
func enterMountNamespace() error {
	const insideEnv = "UNIONKIT_BENCH_INSIDE"
	if os.Getenv(insideEnv) != "" {
		return nil
	}
	self, err := os.Executable()
	unshare, lookErr := exec.LookPath("unshare")
	if err := errors.Join(err, lookErr); err != nil {
		return err
	}
	return unix.Exec(unshare, append([]string{"unshare", "--mount", "--", self}, os.Args[1:]...), append(os.Environ(), insideEnv+"=1"))
}

func check(err error) {
	if err != nil {
		fmt.Fprintln(os.Stderr, "bench:", err)
		os.Exit(1)
	}
}

func run(c *config) error {
	// containerd would not say if igzip were missing. go-archive is faster without pigz.
	_, err := exec.LookPath("igzip")
	err = errors.Join(err, os.Unsetenv("CONTAINERD_DISABLE_IGZIP"), os.Setenv("MOBY_DISABLE_PIGZ", "1"))
	if err != nil {
		return err
	}
	scratch, err := os.MkdirTemp("", "bench")
	if err != nil {
		return err
	}
	defer os.RemoveAll(scratch)
	return onFilesystem("tmpfs", scratch+"/in", func(inputs string) error {
		corpus, err := loadCorpus(c, scratch, inputs)
		if err != nil {
			return err
		}
		printHeading()
		filesystems := c.filesystems
		if len(filesystems) == 0 {
			filesystems = []string{"tmpfs", "ext4", "xfs"}
		}
		for _, fsType := range filesystems {
			err := onFilesystem(fsType, scratch+"/fs", func(dir string) error {
				b := &bench{config: c, fsType: fsType, dir: dir, memory: inputs, corpus: corpus}
				return b.all()
			})
			if err != nil {
				return err
			}
		}
		return nil
	})
}

func (b *bench) all() error {
	// The groups by their usual filesystem.
	tmpfs := []func() error{b.pull, b.deepPull, b.inflate, b.commit, b.export, b.squash, b.recipe, b.oneCore, b.scale, b.peakMemory}
	ext4 := []func() error{b.apply, b.scan, b.deferredPut, b.lookup, b.stress}
	disks := []func() error{b.durablePull, b.besideNeighbour, b.deepPull, b.merge}
	both := []func() error{b.diff, b.remove, b.usage, b.oneMount}
	groups := map[string][]func() error{"tmpfs": slices.Concat(tmpfs, both), "ext4": slices.Concat(disks, ext4, both), "xfs": disks}[b.fsType]
	if len(b.filesystems) > 0 {
		groups = slices.Concat(tmpfs, ext4, both, []func() error{b.durablePull, b.besideNeighbour, b.merge})
	}
	for _, group := range groups {
		if err := group(); err != nil {
			return err
		}
	}
	return nil
}

// onFilesystem runs work on a fresh filesystem, which lies on a loop device unless it
// is a tmpfs.
func onFilesystem(fsType, dir string, work func(dir string) error) error {
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return err
	}
	var err error
	image := dir + ".img"
	switch fsType {
	case "tmpfs":
		err = unix.Mount("tmpfs", dir, "tmpfs", 0, "mode=755,size=4g")
	case "ext4", "xfs":
		defer os.Remove(image)
		flags := map[string]string{"ext4": "-E lazy_itable_init=0,lazy_journal_init=0"}[fsType]
		err = shell(`truncate -s 4G "$1" && "mkfs.$2" -q $3 "$1"`, image, fsType, flags)
		if err == nil {
			// Without direct I/O the device would be a second cache, which writes nothing until it is flushed.
			err = shell(`mount -o loop "$1" "$2" && losetup --direct-io=on "$(findmnt -no SOURCE "$2")"`, image, dir)
		}
	default:
		err = fmt.Errorf("unknown filesystem %q", fsType)
	}
	if err != nil {
		return err
	}
	return errors.Join(work(dir), unix.Unmount(dir, unix.MNT_DETACH))
}

// shell runs a pipeline, in which args are $1 and so on.
func shell(pipeline string, args ...string) error {
	return command("bash", append([]string{"-o", "pipefail", "-c", pipeline, "bash"}, args...)...)
}

func command(name string, args ...string) error {
	out, err := exec.Command(name, args...).CombinedOutput()
	if err != nil {
		return fmt.Errorf("%s: %w: %s", name, err, out)
	}
	return nil
}
