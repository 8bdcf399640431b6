// Command vmtest runs packages' tests in a virtual machine, on any x86-64 Linux
// kernel image:
//
//	go run ./internal/vmtest -kernel IMAGE [-modules DIR] [-run REGEXP] PACKAGES...
//
// The tests run as root, with the module's testdata directories in their usual
// places and an ext4 TMPDIR. UNIONKIT_MAY_SKIP is passed on, and
// UNIONKIT_GUEST is set for the tests that must never run on a host. The guest has
// busybox, the host's programs that -programs names, and no network. It is
// emulated in software, so the host needs neither KVM nor privilege, only
// qemu-system-x86_64, mkfs.ext4 and a static busybox.
//
// The guest starts from an initrd that loads the kernel's modules (initrd.go). It
// then moves to a disk (disk.go) that holds the test binaries and a script that
// runs them (script.go), and reports through its serial ports (qemu.go).
//
// The exit status is 0 if all tests pass, 1 if some fail, and 2 if the guest
// could not be started, crashed or ran out of time.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"time"
)

type config struct {
	kernel, modules string
	selinuxPolicy   string
	programs        []string
	packages        []string
	testFlags       []string
	timeout         time.Duration
	showLog         bool
	race, cgo       bool
}

var errTestsFailed = errors.New("tests failed")

func main() {
	var c config
	flag.StringVar(&c.kernel, "kernel", "", "kernel `image` to boot")
	flag.StringVar(&c.modules, "modules", "", "`directory` with the kernel's modules, unless its drivers are built in")
	flag.DurationVar(&c.timeout, "timeout", 30*time.Minute, "stop the guest after this long")
	flag.BoolVar(&c.showLog, "dmesg", false, "print the kernel log, as is done anyway after a crash")
	flag.BoolVar(&c.race, "race", false, "use the race detector, which needs a C compiler and a static libc")
	flag.BoolVar(&c.cgo, "cgo", false, "build with cgo, which needs the same")
	flag.StringVar(&c.selinuxPolicy, "selinux", "", "enforce the SELinux policy in this CIL `file`, which needs secilc")
	programs := flag.String("programs", "", "copy these `programs`, separated by commas, and their libraries into the guest")
	only := flag.String("run", "", "run only the tests that match this `regexp`")
	skip := flag.String("skip", "", "leave out the tests that match this `regexp`")
	verbose := flag.Bool("v", false, "list the tests as they run")
	short := flag.Bool("short", false, "tell long tests to do less")
	flag.Parse()
	c.packages = flag.Args()
	if *programs != "" {
		c.programs = strings.Split(*programs, ",")
	}
	c.testFlags = []string{
		"-test.run=" + *only,
		"-test.skip=" + *skip,
		"-test.v=" + strconv.FormatBool(*verbose),
		"-test.short=" + strconv.FormatBool(*short),
		// Early enough for a hung test to print its goroutines.
		"-test.timeout=" + (c.timeout * 3 / 4).String(),
	}
	if c.kernel == "" || len(c.packages) == 0 {
		fmt.Fprintln(os.Stderr, "usage: vmtest -kernel IMAGE [flags] PACKAGES...")
		flag.PrintDefaults()
		os.Exit(2)
	}
	if err := run(c); err != nil {
		fmt.Fprintln(os.Stderr, "vmtest:", err)
		if errors.Is(err, errTestsFailed) {
			os.Exit(1)
		}
		os.Exit(2)
	}
}

func run(c config) error {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	if _, err := os.Stat(c.kernel); err != nil {
		return err
	}
	scratch, err := os.MkdirTemp("", "vmtest")
	if err != nil {
		return err
	}
	defer os.RemoveAll(scratch)

	busybox, err := findBusybox()
	if err != nil {
		return err
	}
	if err := makeInitrd(ctx, filepath.Join(scratch, "initrd"), busybox, c.modules); err != nil {
		return err
	}
	if err := makeDisk(ctx, filepath.Join(scratch, "disk"), busybox, c); err != nil {
		return err
	}
	return boot(ctx, scratch, c)
}
