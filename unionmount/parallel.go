package unionmount

import (
	"errors"
	"path"
	"sync"
)

// maxParallel lets many busy mounts wait out their retries together, without
// starting a thread for each of thousands.
const maxParallel = 64

// inParallel calls unmount for each of paths, which are in an order fit for
// unmounting, and returns all the errors.
func inParallel(paths []string, unmount func(path string) error) error {
	errs := make([]error, len(paths))
	call := func(i int) { errs[i] = asError("unmount", paths[i], unmount(paths[i])) }
	if len(paths) < 2 || !othersSeeSameMounts() {
		for i := range paths {
			call(i)
		}
		return errors.Join(errs...)
	}
	slots := make(chan struct{}, maxParallel)
	for _, wave := range waves(paths) {
		var running sync.WaitGroup
		for _, i := range wave {
			slots <- struct{}{}
			running.Add(1)
			go func() {
				defer running.Done()
				defer func() { <-slots }()
				call(i)
			}()
		}
		running.Wait()
	}
	return errors.Join(errs...)
}

// waves groups the indexes of paths so that each path is in a later group than
// all earlier ones that are above it, below it or the same.
func waves(paths []string) [][]int {
	var groups [][]int
	// The first wave that is free of mounts at, and at or below, a path.
	freeAt, freeWithin := make(map[string]int), make(map[string]int)
	for i, p := range paths {
		wave := freeWithin[p]
		for dir := p; dir != path.Dir(dir); dir = path.Dir(dir) {
			wave = max(wave, freeAt[dir])
		}
		freeAt[p] = wave + 1
		for dir := p; dir != path.Dir(dir); dir = path.Dir(dir) {
			freeWithin[dir] = max(freeWithin[dir], wave+1)
		}
		if wave == len(groups) {
			groups = append(groups, nil)
		}
		groups[wave] = append(groups[wave], i)
	}
	return groups
}
