package testenv

import (
	"fmt"
	"testing"

	"golang.org/x/sys/unix"
	"gotest.tools/v3/assert"
)

// A Feature is something that Linux has had since a known version.
type Feature struct {
	Name         string
	Major, Minor int
}

// The features that tests ask for. docs/mounts.md says where the versions are from.
var (
	MountAPI              = Feature{"fsopen and open_tree", 5, 2}
	Openat2               = Feature{"openat2", 5, 6}
	StatxMountID          = Feature{"mount ids from statx", 5, 8}
	UnprivilegedWhiteouts = Feature{"whiteout devices made by any user", 5, 8}
	Volatile              = Feature{"overlay's volatile option", 5, 10}
	UserXattr             = Feature{"overlay's userxattr option, and overlay in a user namespace", 5, 11}
	IDMappedMounts        = Feature{"idmapped mounts", 5, 12}
	IDMappedLowers        = Feature{"idmapped lowers in overlay", 5, 19}
	DataLowers            = Feature{"overlay's data-only lowers", 6, 5}
	TmpfsUserXattrs       = Feature{"user xattrs on tmpfs", 6, 6}
	LowerdirPlus          = Feature{"overlay's lowerdir+ option", 6, 7}
	EscapedXattrs         = Feature{"overlay's escaped xattrs", 6, 7}
	Statmount             = Feature{"statmount and listmount", 6, 8}
	FullStatmount         = Feature{"statmount with every field of the mount table", 6, 13}
)

// KernelHas reports whether the running kernel is as new as the feature. It goes
// by the version alone, so that a broken probe in the library cannot make a test
// skip. A vendor's older kernel may have the feature although this says no.
func KernelHas(t testing.TB, feature Feature) bool {
	t.Helper()
	var name unix.Utsname
	assert.NilError(t, unix.Uname(&name))
	has, err := feature.isIn(unix.ByteSliceToString(name.Release[:]))
	assert.NilError(t, err)
	return has
}

// NeedKernel skips the test, with the need "kernel", if the kernel is older than
// any of the features. On a newer kernel the test runs, and fails if the feature
// does not work.
func NeedKernel(t testing.TB, features ...Feature) {
	t.Helper()
	for _, feature := range features {
		if !KernelHas(t, feature) {
			Skip(t, "kernel", fmt.Sprintf("Linux %d.%d brought %s", feature.Major, feature.Minor, feature.Name))
		}
	}
}

func (f Feature) isIn(release string) (bool, error) {
	var major, minor int
	if _, err := fmt.Sscanf(release, "%d.%d", &major, &minor); err != nil {
		return false, fmt.Errorf("parse kernel release %q: %w", release, err)
	}
	return major > f.Major || major == f.Major && minor >= f.Minor, nil
}
