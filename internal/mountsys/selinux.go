package mountsys

// This file compares labels by what they mean.
//
// The mount table does not show a label as it was given. The kernel sorts its
// categories (c345,c12 becomes c12,c345), joins runs (c1,c2,c3 becomes c1.c3),
// shortens a range whose ends are equal (s0-s0 becomes s0), and replaces the
// policy's aliases with their primary names.

import (
	"cmp"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
)

// fsDir is where selinuxfs is mounted.
const fsDir = "/sys/fs/selinux"

// SELinuxIsOn reports whether the system appears to use SELinux.
func SELinuxIsOn() bool {
	_, err := os.Stat(fsDir + "/enforce")
	return err == nil
}

// MountLabel returns the context option among a mount's options as the mount
// table shows them, or "" if there is none.
func MountLabel(options string) string {
	_, label, _ := strings.Cut(","+options, ",context=")
	end := ","
	if strings.HasPrefix(label, `"`) { // it has a comma
		label, end = label[1:], `"`
	}
	label, _, _ = strings.Cut(label, end)
	return UnescapeOctal(label)
}

// SameLabel reports whether two labels mean the same. Only where their text differs
// in more than form does it ask the kernel, which knows the aliases.
func SameLabel(a, b string) bool {
	if CanonicalLabel(a) == CanonicalLabel(b) {
		return true
	}
	return a != "" && b != "" && primaryName(a) == primaryName(b)
}

// primaryName returns a label as the loaded policy writes it, or unchanged if the
// kernel will not say.
func primaryName(label string) string {
	file, err := os.OpenFile(fsDir+"/context", os.O_RDWR, 0)
	if err != nil {
		return label
	}
	defer file.Close()
	if _, err := file.WriteString(label + "\x00"); err != nil {
		return label
	}
	answer := make([]byte, os.Getpagesize())
	n, err := file.Read(answer)
	if err != nil {
		return label
	}
	return strings.TrimSuffix(string(answer[:n]), "\x00")
}

// CanonicalLabel writes a label's levels as the kernel does. It makes no system call,
// and keeps whatever it does not understand.
func CanonicalLabel(label string) string {
	fields := strings.SplitN(label, ":", 4) // user, role, type, levels
	if len(fields) < 4 {
		return label
	}
	levels := strings.Split(fields[3], "-")
	for i, level := range levels {
		sensitivity, categories, found := strings.Cut(level, ":")
		if found {
			levels[i] = sensitivity + ":" + canonicalCategories(categories)
		}
	}
	fields[3] = strings.Join(slices.Compact(levels), "-")
	return strings.Join(fields, ":")
}

// A run is the categories from first to last.
type run struct{ first, last int64 }

func (r run) String() string {
	switch r.last - r.first {
	case 0:
		return fmt.Sprintf("c%d", r.first)
	case 1:
		return fmt.Sprintf("c%d,c%d", r.first, r.last)
	}
	return fmt.Sprintf("c%d.c%d", r.first, r.last)
}

func canonicalCategories(list string) string {
	var runs []run
	for text := range strings.SplitSeq(list, ",") {
		first, last, isRange := strings.Cut(text, ".")
		if !isRange {
			last = first
		}
		r := run{categoryNumber(first), categoryNumber(last)}
		if r.first < 0 || r.last < r.first {
			return list
		}
		runs = append(runs, r)
	}
	slices.SortFunc(runs, func(a, b run) int { return cmp.Compare(a.first, b.first) })
	var texts []string
	current := runs[0]
	for _, r := range runs[1:] {
		if r.first > current.last+1 {
			texts = append(texts, current.String())
			current = r
		}
		current.last = max(current.last, r.last)
	}
	return strings.Join(append(texts, current.String()), ",")
}

// categoryNumber returns -1 for a name that is not "c" and a number.
func categoryNumber(name string) int64 {
	number, err := strconv.ParseInt(strings.TrimPrefix(name, "c"), 10, 32)
	if err != nil || name != "c"+strconv.FormatInt(number, 10) {
		return -1
	}
	return number
}
