package record

import "fmt"

// CheckIDMap refuses what the kernel refuses in an id map: ranges that are empty,
// go past the highest id or overlap.
func CheckIDMap[R ~struct{ ContainerID, HostID, Size uint32 }](ranges []R) error {
	type idRange struct{ ContainerID, HostID, Size uint32 }
	for i := range ranges {
		a := idRange(ranges[i])
		if a.Size == 0 || a.ContainerID+a.Size < a.ContainerID || a.HostID+a.Size < a.HostID {
			return fmt.Errorf("the range %v is empty or goes past the highest id", a)
		}
		for _, earlier := range ranges[:i] {
			b := idRange(earlier)
			inContainer := a.ContainerID < b.ContainerID+b.Size && b.ContainerID < a.ContainerID+a.Size
			onHost := a.HostID < b.HostID+b.Size && b.HostID < a.HostID+a.Size
			if inContainer || onHost {
				return fmt.Errorf("the ranges %v and %v overlap", b, a)
			}
		}
	}
	return nil
}
