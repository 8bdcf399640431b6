package main

import (
	"context"
	"fmt"
	"math/rand/v2"
	"os"
	"runtime"
	"runtime/pprof"
	"slices"
	"time"

	"golang.org/x/sys/unix"
)

// bench is the benchmarks' setting on one filesystem.
type bench struct {
	*config
	fsType string
	dir    string // on the filesystem
	memory string // on tmpfs
	*corpus
}

// A contender does the work once, and has the trial time the part that counts.
type contender struct {
	name string
	run  func(*trial) error
}

type trial struct {
	name      string
	took, cpu time.Duration
	// verify asks the contender to describe, in result, what it produced.
	verify bool
	result string
	size   int64 // of the result, if that is compressed
}

func (t *trial) time(work func() error) (err error) {
	pprof.Do(ctx, pprof.Labels("contender", t.name), func(context.Context) {
		cpuBefore, start := cpuTime(), time.Now()
		err = work()
		t.took += time.Since(start)
		t.cpu += cpuTime() - cpuBefore
	})
	return err
}

// cpuTime is what all threads of this process have used, in the kernel too.
func cpuTime() time.Duration {
	var used unix.Timespec
	check(unix.ClockGettime(unix.CLOCK_PROCESS_CPUTIME_ID, &used))
	return time.Duration(used.Nano())
}

// byCPU has c judged by its CPU time.
func (c contender) byCPU() contender {
	return contender{c.name, func(t *trial) error {
		err := c.run(t)
		t.took = t.cpu
		return err
	}}
}

const row = "%-34s %-6s %9s  %-28s %9s %7s  %s\n"

func printHeading() { fmt.Printf(row, "work", "on", "unionkit", "peer", "", "ratio", "") }

func (c *config) wants(names ...string) bool { return slices.ContainsFunc(names, c.only.MatchString) }

// contest runs ours, the first contender, and the peers in shuffled order. An
// extra first round warms them up and compares their results.
func (b *bench) contest(name string, roundsFactor int, contenders ...contender) error {
	if !b.wants(name) {
		return nil
	}
	rounds := b.rounds * roundsFactor
	if b.small {
		rounds = 1
	}
	times, results := make([][]time.Duration, len(contenders)), make([]*trial, len(contenders))
	for round := range rounds + 1 {
		for _, i := range rand.Perm(len(contenders)) {
			t := &trial{name: contenders[i].name, verify: round == 0}
			if roundsFactor == 1 { // so that none pays for what another left
				runtime.GC()
				if err := b.sync(); err != nil {
					return err
				}
			}
			if err := contenders[i].run(t); err != nil {
				return fmt.Errorf("%s, %s: %w", name, contenders[i].name, err)
			}
			if t.verify {
				results[i] = t
			} else {
				times[i] = append(times[i], t.took)
			}
		}
	}
	for i := 1; i < len(contenders); i++ {
		if results[i].result != results[0].result || results[0].result == "" {
			return fmt.Errorf("%s: we produced %q, and %s %q", name, results[0].result, contenders[i].name, results[i].result)
		}
		ours, theirs := median(times[0]), median(times[i])
		ratio, note := fmt.Sprintf("%.2f", float64(theirs)/float64(ours)), ""
		if results[i].size > 0 {
			note = fmt.Sprintf("size %+.1f%%", 100*(float64(results[0].size)/float64(results[i].size)-1))
		}
		fmt.Printf(row, name, b.fsType, brief(ours), contenders[i].name, brief(theirs), ratio, note)
	}
	return nil
}

func (b *bench) sync() error {
	dir, err := os.Open(b.dir)
	if err != nil {
		return err
	}
	defer dir.Close()
	return unix.Syncfs(int(dir.Fd()))
}

func median(times []time.Duration) time.Duration {
	slices.Sort(times)
	return times[len(times)/2]
}

// brief keeps three digits.
func brief(d time.Duration) string {
	unit := time.Duration(1)
	for d/unit >= 1000 {
		unit *= 10
	}
	return d.Round(unit).String()
}
