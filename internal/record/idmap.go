package record

import (
	"cmp"
	"fmt"
	"slices"
)

// An IDMap maps Size consecutive user or group ids.
type IDMap struct {
	ContainerID, HostID, Size uint32
}

// CheckIDMap refuses what the kernel refuses in an id map: ranges that are empty,
// go past the highest id or overlap.
func CheckIDMap(ranges []IDMap) error {
	for i, a := range ranges {
		if a.Size == 0 || a.ContainerID+a.Size < a.ContainerID || a.HostID+a.Size < a.HostID {
			return fmt.Errorf("the range %v is empty or goes past the highest id", a)
		}
		for _, b := range ranges[:i] {
			inContainer := a.ContainerID < b.ContainerID+b.Size && b.ContainerID < a.ContainerID+a.Size
			onHost := a.HostID < b.HostID+b.Size && b.HostID < a.HostID+a.Size
			if inContainer || onHost {
				return fmt.Errorf("the ranges %v and %v overlap", b, a)
			}
		}
	}
	return nil
}

// SameIDMap reports whether two valid maps translate alike, however their ranges
// are ordered and divided.
func SameIDMap(a, b []IDMap) bool { return slices.Equal(joinRanges(a), joinRanges(b)) }

func joinRanges(ranges []IDMap) (joined []IDMap) {
	byContainerID := func(a, b IDMap) int { return cmp.Compare(a.ContainerID, b.ContainerID) }
	for _, next := range slices.SortedFunc(slices.Values(ranges), byContainerID) {
		if len(joined) > 0 {
			last := &joined[len(joined)-1]
			if last.ContainerID+last.Size == next.ContainerID && last.HostID+last.Size == next.HostID {
				last.Size += next.Size
				continue
			}
		}
		joined = append(joined, next)
	}
	return joined
}
