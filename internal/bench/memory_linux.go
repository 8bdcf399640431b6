package main

import (
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strings"

	"github.com/unionkit/unionkit/whiteout"
	"github.com/unionkit/unionkit/xattrscan"
)

const memoryCommand = "peak-memory"

// peakMemory runs each operation in a new process. The figure is that of the
// whole process, with the peers linked in, for the hungriest encoding.
func (b *bench) peakMemory() error {
	dir := b.dir + "/applied"
	for _, l := range b.layers {
		if !b.wants("memory " + l.name) {
			continue
		}
		peaks := map[string]int{}
		operations := []string{"apply", "diff", "scan"}
		for _, encoding := range []string{"tar", "gzip", "zstd"} {
			for _, operation := range operations {
				out, err := exec.Command("/proc/self/exe", memoryCommand, operation, encoding, l.file(encoding), dir).CombinedOutput()
				var kib int
				if _, scanErr := fmt.Sscan(string(out), &kib); err != nil || scanErr != nil {
					return fmt.Errorf("%s for its memory: %w: %s", operation, errors.Join(err, scanErr), out)
				}
				peaks[operation] = max(peaks[operation], kib)
			}
			if err := os.RemoveAll(dir); err != nil {
				return err
			}
		}
		for _, operation := range operations {
			fmt.Printf(row, "memory "+l.name+" "+operation, b.fsType, fmt.Sprintf("%d MiB", peaks[operation]>>10), "", "", "")
		}
	}
	return nil
}

func runForMemory(args []string) (err error) {
	switch operation, encoding, file, dir := args[0], args[1], args[2], args[3]; operation {
	case "apply":
		err = unpacker(applyOurs).into(dir, file, nil)
	case "diff":
		compression := map[string]whiteout.Compression{"gzip": whiteout.Gzip, "zstd": whiteout.Zstd}[encoding]
		_, err = whiteout.Diff(ctx, io.Discard, dir, whiteout.DiffOptions{Format: whiteout.Overlay, Compression: compression})
	case "scan":
		err = withInput(file, func(layer *os.File) error {
			_, err := xattrscan.Scan(ctx, layer, xattrscan.Options{})
			return err
		})
	}
	status, statusErr := os.ReadFile("/proc/self/status")
	_, peak, _ := strings.Cut(string(status), "VmHWM:")
	peak, _, _ = strings.Cut(peak, "\n")
	fmt.Println(peak)
	return errors.Join(err, statusErr)
}
