package main

import (
	"context"
	"fmt"
	"io"
	"slices"
	"sync"
	"sync/atomic"
	"text/tabwriter"
	"time"
)

// A batch makes one kind of call for a run of containers.
type batch struct {
	verb      string
	call      func(id int) error
	first     int
	latencies []time.Duration
}

// A stage runs its batches at the same time.
type stage struct {
	name    string
	batches []*batch
	leaves  int // containers mounted
	elapsed time.Duration
}

// run stops at the first error.
func (s *stage) run(ctx context.Context, c config, progress io.Writer) error {
	ctx, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	var (
		workers sync.WaitGroup
		done    atomic.Int64
	)
	start := time.Now()
	for _, b := range s.batches {
		b.latencies = make([]time.Duration, c.count)
		var taken atomic.Int64
		for range min(c.parallel, c.count) {
			workers.Add(1)
			go func() {
				defer workers.Done()
				for i := int(taken.Add(1)) - 1; i < c.count && ctx.Err() == nil; i = int(taken.Add(1)) - 1 {
					called := time.Now()
					if err := b.call(b.first + i); err != nil {
						fail(err)
						return
					}
					b.latencies[i] = time.Since(called)
					done.Add(1)
				}
			}()
		}
	}
	finished := make(chan struct{})
	go func() {
		workers.Wait()
		s.elapsed = time.Since(start)
		close(finished)
	}()
	for running := true; running; {
		select {
		case <-finished:
			running = false
		case <-time.After(time.Second):
		}
		fmt.Fprintf(progress, "%s: %d of %d\n", s.name, done.Load(), c.count*len(s.batches))
	}
	return context.Cause(ctx)
}

func total(stages []*stage) (sum time.Duration) {
	for _, s := range stages {
		sum += s.elapsed
	}
	return sum
}

func printTable(out io.Writer, title string, stages []*stage) {
	fmt.Fprintf(out, "\nWith %s:\n", title)
	table := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, "STAGE\tTIME\tPER CALL\tCALLS\tMEDIAN\t99%\tSLOWEST")
	for _, s := range stages {
		calls := len(s.batches) * len(s.batches[0].latencies)
		heading := fmt.Sprintf("%s\t%s\t%d µs", s.name, millis(s.elapsed), s.elapsed.Microseconds()/int64(calls))
		for _, b := range s.batches {
			sorted := slices.Sorted(slices.Values(b.latencies))
			n := len(sorted)
			fmt.Fprintf(table, "%s\t%d %s\t%s\t%s\t%s\n", heading, n, b.verb, millis(sorted[n/2]), millis(sorted[n*99/100]), millis(sorted[n-1]))
			heading = "\t\t"
		}
	}
	fmt.Fprintf(table, "total\t%s\n", millis(total(stages)))
	_ = table.Flush() // like the other writes to out
}

func millis(d time.Duration) string { return fmt.Sprintf("%.1f ms", d.Seconds()*1000) }
