package overlay

import (
	"fmt"
	"slices"
	"strconv"
	"strings"

	pkgerrors "github.com/pkg/errors"
)

// A Kernel describes a kernel to [Advisories].
type Kernel struct {
	// Release is the output of uname -r, such as "5.15.0-91-generic".
	Release string
	// SELinux says that a policy is loaded, enforced or not.
	SELinux bool
}

// RunningKernel describes this machine's kernel.
func RunningKernel() (Kernel, error) {
	kernel, err := runningKernel()
	return kernel, pkgerrors.WithStack(err)
}

// An Advisory is a known way in which overlayfs is slow or unsafe.
type Advisory struct {
	// ID is a short name that never changes, such as "synchronous-aio".
	ID string
	// Effect and Remedy are sentences for an operator.
	Effect, Remedy string
	// Fix names the commit that ended the problem, if it was the kernel's.
	Fix string
	// Basis says why the advisory applies, and how sure that is.
	Basis string
}

// Advisories returns the known problems of a kernel, and those that f shows, if
// it is not nil. The error, for a release that does not begin with a version,
// matches [io/fs.ErrInvalid].
//
// Vendors backport both features and fixes, so what follows from the release is
// likely and not certain. The list is no security audit.
func Advisories(k Kernel, f *Features) ([]Advisory, error) {
	v, err := parseRelease(k.Release)
	if err != nil {
		return nil, pkgerrors.WithStack(err)
	}
	// Metacopy needs the stacked file operations of 4.19. Where it works on an
	// older release, they have been backported, as in RHEL 8.
	stacked := !v.before(4, 19) || (f != nil && f.Metacopy == nil)
	found := byRelease(v, stacked, k.SELinux)
	for i := range found {
		found[i].Basis = fmt.Sprintf("Likely, not certain: it follows from release %s, and vendors backport.", k.Release)
	}
	if f != nil {
		found = append(found, byProbes(f)...)
	}
	return found, nil
}

func byRelease(v version, stacked, selinux bool) []Advisory {
	var found []Advisory
	if stacked && v.before(5, 6) {
		found = append(found, Advisory{
			ID:     "synchronous-aio",
			Effect: "Asynchronous I/O runs synchronously. One published run of direct reads fell from 584 to 70 MB/s.",
			Remedy: "Use Linux 5.6 or later, or keep such files on a volume outside the overlay.",
			Fix:    `2406a307ac7d ("ovl: implement async IO routines"), Linux 5.6`,
		})
	}
	if stacked && selinux && v.before(5, 8) {
		found = append(found, Advisory{
			ID:     "selinux-writes",
			Effect: "Every write looks up security xattrs, which with SELinux costs about 40% on 1 KiB writes.",
			Remedy: "Linux 5.8 wins back about half of that. Otherwise write in larger pieces, or to a volume.",
			Fix:    `"ovl: inherit SB_NOSEC flag from upperdir", Linux 5.8`,
		})
	}
	if v.before(5, 8) {
		found = append(found, Advisory{
			ID:     "torn-mount-table",
			Effect: "The mount table can skip entries while others mount, so that a cleanup misses a mount.",
			Remedy: "Use Linux 5.8 or later, or check again before deleting a directory that held mounts.",
			Fix:    `9f6c61f96f2d ("proc/mounts: add cursor"), Linux 5.8`,
		})
	}
	if !v.before(5, 11) && v.before(6, 2) && !v.mayHave(version{5, 15, 91}, version{6, 1, 9}) {
		found = append(found, Advisory{
			ID:     "setuid-copy-up",
			Effect: "Copy-up in a user namespace keeps a setuid owner who is not mapped there, which lets a user become root (CVE-2023-0386).",
			Remedy: "Use Linux 5.15.91, 6.1.9, 6.2 or later, or forbid unprivileged user namespaces.",
			Fix:    `4f11ada10d0a ("ovl: fail on invalid uid/gid mapping at copy up"), Linux 6.2`,
		})
	}
	// Not mayHave: a vendor's "6.5.0" may well be older than the fix.
	if v[0] == 6 && v[1] == 5 && v[2] < 8 {
		found = append(found, Advisory{
			ID:     "escaped-commas",
			Effect: "Mount options are split at escaped commas too, so a path with a comma is misread.",
			Remedy: "Use Linux 6.5.8 or later, or keep commas out of layer paths.",
			Fix:    `c34706acf40b ("ovl: fix regression in parsing of mount options with escaped comma"), Linux 6.5.8 and 6.6`,
		})
	}
	return found
}

func byProbes(f *Features) []Advisory {
	var found []Advisory
	add := func(applies bool, id, effect, remedy string) {
		if applies {
			found = append(found, Advisory{ID: id, Effect: effect, Remedy: remedy, Basis: "Found by probing."})
		}
	}
	add(isNo(f.DType), "no-d-type",
		"Listings give no file types, so deleted files stay listed.",
		"Use another filesystem, or make XFS again with ftype=1.")
	add(isNo(f.Xattrs), "no-xattrs",
		"Opaque directories cannot be recorded, so a directory cannot be replaced.",
		"Keep layers on a filesystem with xattrs, such as ext4 or XFS.")
	add(f.NeedsUserXattr(), "needs-userxattr",
		"Without userxattr the kernel mounts but ignores opaque directories, and shows deleted files.",
		"Mount with userxattr, and unpack layers in that format.")
	add(f.Mount == nil && isNo(f.EscapedXattrs), "no-escaped-xattrs",
		"Overlay's own xattrs in an image do not show, so overlay layers stored inside it lose their opaque directories.",
		"Use Linux 6.7 or later, or keep such layers on a volume.")
	add(f.Defaults.Metacopy || f.Defaults.RedirectDir, "redirects-by-default",
		"Mounts by other programs get metacopy or redirect_dir. Copying their upper directory then gives zeroed files and empty directories.",
		"Turn the module's metacopy and redirect_dir parameters off, or export with a tool that resolves both.")
	add(f.Defaults.Index, "index-by-default",
		"Mounts by other programs get index=on, and fail as busy while an old mount lingers in another namespace.",
		"Turn the module's index parameter off, or mount with index=off.")
	return found
}

// A version is a kernel's major, minor and patch number.
type version [3]int

func parseRelease(release string) (version, error) {
	end := strings.IndexFunc(release+"-", func(r rune) bool { return r != '.' && (r < '0' || r > '9') })
	numbers := strings.Split(strings.TrimSuffix(release[:end], "."), ".")
	var v version
	for i, number := range numbers[:min(len(numbers), len(v))] {
		n, err := strconv.Atoi(number)
		if err != nil || len(numbers) < 2 {
			return v, invalidf("kernel release %q does not begin with a version", release)
		}
		v[i] = n
	}
	return v, nil
}

func (v version) before(major, minor int) bool {
	return slices.Compare(v[:2], []int{major, minor}) < 0
}

// mayHave reports whether v is in one of the stable series, at or after the
// given release. Debian and Ubuntu follow those series but always say ".0".
func (v version) mayHave(fixes ...version) bool {
	return slices.ContainsFunc(fixes, func(fix version) bool {
		return v[0] == fix[0] && v[1] == fix[1] && (v[2] >= fix[2] || v[2] == 0)
	})
}

// missingFeature names a feature that s needs and that a kernel is too old for, or
// returns "". Vendors backport, so this only explains a refusal and never causes one.
func missingFeature(s Stack, v version) string {
	for _, feature := range []struct {
		wanted       bool
		name         string
		major, minor int
	}{
		{true, "this package", 4, 19},
		{s.Volatile, "Volatile", 5, 10},
		{s.UserXattr, "UserXattr", 5, 11},
		{len(s.UIDMap) > 0, "mapping ids with UIDMap and GIDMap", 5, 19},
		{len(s.DataLowers) > 0, "DataLowers", 6, 5},
		{len(s.DataLowers) > 0 && !s.Metacopy, "DataLowers without Metacopy", 6, 16},
	} {
		if feature.wanted && v.before(feature.major, feature.minor) {
			return fmt.Sprintf("%s needs Linux %d.%d, and this is %d.%d", feature.name, feature.major, feature.minor, v[0], v[1])
		}
	}
	return ""
}
