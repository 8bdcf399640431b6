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
	layers []layer
}

// A contender does the work once, and has the trial time the part that counts.
type contender struct {
	name string
	run  func(*trial) error
}

type trial struct {
	name string
	took time.Duration
	// verify asks the contender to describe, in result, what it produced.
	verify bool
	result string
}

func (t *trial) time(work func() error) (err error) {
	pprof.Do(ctx, pprof.Labels("contender", t.name), func(context.Context) {
		start := time.Now()
		err = work()
		t.took += time.Since(start)
	})
	return err
}

const row = "%-30s %-6s %10s  %-28s %10s %8s\n"

func printHeading() { fmt.Printf(row, "work", "on", "unionkit", "peer", "", "ratio") }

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
	times, results := make([][]time.Duration, len(contenders)), make([]string, len(contenders))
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
				results[i] = t.result
			} else {
				times[i] = append(times[i], t.took)
			}
		}
	}
	for i := 1; i < len(contenders); i++ {
		if results[i] != results[0] || results[0] == "" {
			return fmt.Errorf("%s: we produced %q, and %s %q", name, results[0], contenders[i].name, results[i])
		}
		ours, theirs := median(times[0]), median(times[i])
		fmt.Printf(row, name, b.fsType, brief(ours), contenders[i].name, brief(theirs), fmt.Sprintf("%.2f", float64(theirs)/float64(ours)))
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
