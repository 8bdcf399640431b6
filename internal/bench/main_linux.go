// Bench runs unionkit and its peers interleaved in one process, checks that they
// produce the same result, and prints medians and ratios. It needs root, GNU tar,
// mkfs.ext4 and, unless -debian or -small is given, debootstrap.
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
	"strings"

	"golang.org/x/sys/unix"
)

type config struct {
	small       bool
	rounds      int
	only        *regexp.Regexp
	filesystems []string
	debian      string
}

var ctx = context.Background()

func main() {
	if len(os.Args) > 1 && os.Args[1] == memoryCommand {
		check(runForMemory(os.Args[2:]))
		return
	}
	var c config
	flag.BoolVar(&c.small, "small", false, "run once on tiny inputs, to see that everything works")
	flag.IntVar(&c.rounds, "rounds", 5, "rounds of the long benchmarks; the short ones run more")
	flag.StringVar(&c.debian, "debian", "", "a debootstrap root to use instead of making one")
	only := flag.String("only", "", "run the benchmarks whose names match this `regexp`")
	filesystems := flag.String("fs", "tmpfs,ext4", "the filesystems to run on")
	profile := flag.String("cpuprofile", "", "write a profile to this `file`; read it with pprof -tagfocus=contender=unionkit")
	flag.Parse()
	c.filesystems = strings.Split(*filesystems, ",")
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
	// containerd is faster without its external decompressors.
	err := errors.Join(os.Setenv("CONTAINERD_DISABLE_PIGZ", "1"), os.Setenv("CONTAINERD_DISABLE_IGZIP", "1"), os.Setenv("MOBY_DISABLE_PIGZ", "1"))
	if err != nil {
		return err
	}
	scratch, err := os.MkdirTemp("", "bench")
	if err != nil {
		return err
	}
	defer os.RemoveAll(scratch)
	return onFilesystem("tmpfs", scratch+"/in", func(inputs string) error {
		layers, err := makeLayers(c, scratch, inputs)
		if err != nil {
			return err
		}
		printHeading()
		for _, fsType := range c.filesystems {
			err := onFilesystem(fsType, scratch+"/fs", func(dir string) error {
				b := &bench{config: c, fsType: fsType, dir: dir, memory: inputs, layers: layers}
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
	for _, group := range []func() error{b.apply, b.diff, b.scan, b.peakMemory, b.oneMount, b.deferredPut, b.lookup, b.stress} {
		if err := group(); err != nil {
			return err
		}
	}
	return nil
}

// onFilesystem runs work on a fresh filesystem, which for ext4 has a journal and
// lies on a loop device.
func onFilesystem(fsType, dir string, work func(dir string) error) error {
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return err
	}
	var err error
	switch image := dir + ".img"; fsType {
	case "tmpfs":
		err = unix.Mount("tmpfs", dir, "tmpfs", 0, "mode=755")
	case "ext4":
		defer os.Remove(image)
		if err = command("mkfs.ext4", "-q", "-E", "lazy_itable_init=0,lazy_journal_init=0", image, "4G"); err == nil {
			err = command("mount", "-o", "loop", image, dir)
		}
	default:
		err = fmt.Errorf("unknown filesystem %q", fsType)
	}
	if err != nil {
		return err
	}
	return errors.Join(work(dir), unix.Unmount(dir, unix.MNT_DETACH))
}

func command(name string, args ...string) error {
	if out, err := exec.Command(name, args...).CombinedOutput(); err != nil {
		return fmt.Errorf("%s: %w: %s", name, err, out)
	}
	return nil
}
