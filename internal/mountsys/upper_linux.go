package mountsys

// This file holds what overlay and aufs do alike with their layers: they read the
// records, stamp the upper, and keep it to one mount at a time.

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"time"

	"golang.org/x/sys/unix"

	"github.com/unionkit/unionkit/internal/dirfd"
	"github.com/unionkit/unionkit/internal/record"
)

var errInUse = fmt.Errorf("another mount writes to it; unmount that, which may be detached or in another mount namespace: %w",
	unix.EBUSY)

// CheckUnshared refuses as a writable upper a directory whose record says that it shares
// its files, unless their other names have gone since.
func CheckUnshared(ctx context.Context, path string) error {
	fd, err := OpenLayer(path)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	shared, err := dirfd.HasOutsideLinks(ctx, fd)
	if shared {
		return fmt.Errorf("it shares its files with another layer directory, which a write would change too; "+
			"remove that one, mount a copy, or put this one among Lowers: %w", fs.ErrInvalid)
	}
	return err
}

// ReadRecord returns the record of the directory at a path of any length. One that
// cannot be reached has none: the mount will say what is wrong with it.
func ReadRecord(path string) (r record.Record, err error) {
	err = dirfd.Inode{FD: unix.AT_FDCWD, Name: path + "/."}.WithShortName(func(dir dirfd.Inode) error {
		r, err = record.Read(dir)
		return err
	})
	if IsMissing(err) || errors.Is(err, unix.EACCES) || errors.Is(err, unix.ENAMETOOLONG) || errors.Is(err, unix.ELOOP) {
		return record.Record{}, nil
	}
	return r, err
}

// OpenLayer opens the directory at a path of any length for reading. It returns bare errnos.
func OpenLayer(path string) (fd int, err error) {
	err = dirfd.Inode{FD: unix.AT_FDCWD, Name: path + "/."}.WithShortName(func(dir dirfd.Inode) error {
		fd, err = dirfd.OpenQuietly(dir.FD, dir.Name, unix.O_DIRECTORY)
		return err
	})
	var errno unix.Errno
	if errors.As(err, &errno) {
		return -1, errno
	}
	return fd, err
}

// An Upper is an upper directory that no other call is mounting.
type Upper struct {
	FD int
	// Record is the one that it had when it was opened.
	Record record.Record

	isNew     bool // empty, and never mounted
	isStamped bool
}

// OpenUpper waits for other calls that are mounting the directory. The error matches
// EBUSY if fuse-overlayfs is writing to it.
func OpenUpper(ctx context.Context, path string) (*Upper, error) {
	fd, err := OpenLayer(path)
	if err != nil {
		return nil, err
	}
	u := &Upper{FD: fd}
	err = ClaimAlone(ctx, fd, record.AsUpper)
	if err == nil {
		u.Record, err = record.Read(dirfd.Inode{FD: fd})
	}
	if err == nil && !u.Record.Mounted {
		u.isNew, err = IsEmpty(fd)
	}
	if err != nil {
		u.Close()
		return nil, err
	}
	return u, nil
}

// Close lets others mount the directory.
func (u *Upper) Close() {
	record.AsUpper.Drop(u.FD)
	unix.Close(u.FD)
}

// IsNew reports whether nothing has been written in the directory, and no Mount has used it.
func (u *Upper) IsNew() bool { return u.isNew }

// Stamp adds to the directory's record what a mount is about to make true of it. The
// argument has the mount's format, traits and id maps, and says whether it has lowers.
func (u *Upper) Stamp(mount record.Record) error {
	r := u.Record
	if r.PromotedTo != 0 { // Promote would pass over what the mount writes
		return record.ErrPromoted
	}
	if !r.Exists() {
		r.Format = mount.Format
	}
	if !u.Record.Exists() && u.isNew { // the past of any other is unknown
		r.Begun, r.Base = record.Now(), true
	}
	if mount.OnLowers {
		r.OnLowers, r.Base = true, false
	}
	if len(r.UIDMap) == 0 {
		r.UIDMap, r.GIDMap = mount.UIDMap, mount.GIDMap
	}
	r.IDMappedLowers = r.IDMappedLowers || mount.IDMappedLowers
	r.Own |= mount.Own
	r.Below |= mount.Below
	r.Mounted, r.Shared = true, false // the caller has called CheckUnshared
	if r.String() == u.Record.String() {
		return nil
	}
	err := record.Write(u.FD, r)
	u.isStamped = err == nil
	// A container must start again on a full disk, unless its record would then mislead.
	wouldMislead := u.Record.Exists() && (r.Own != u.Record.Own || len(r.UIDMap) != len(u.Record.UIDMap))
	if IsDiskFull(err) && !wouldMislead {
		return nil
	}
	return err
}

// Unstamp undoes Stamp after a mount has failed.
func (u *Upper) Unstamp() {
	if u.isStamped {
		_ = record.Restore(u.FD, u.Record) // at worst it claims what the next mount would
	}
}

// IsEmpty reports whether a newly opened directory has no entries.
func IsEmpty(dir int) (empty bool, err error) {
	var buffer [512]byte
	empty = true
	for more := true; empty && more; {
		more, err = dirfd.ReadEntries(dir, buffer[:], func(dirfd.Entry) { empty = false })
	}
	return empty && err == nil, err
}

// ClaimAlone takes a claim on an open directory once nobody else has it.
func ClaimAlone(ctx context.Context, dir int, claim record.Claim) error {
	isInUse := func(err error) bool { return errors.Is(err, errInUse) }
	return Retry(ctx, defaultTimeout, isInUse, func() error {
		if err := claim.Take(dir); err != nil {
			return err
		}
		// Of two who take it at once, at least one sees the other.
		held, err := claim.IsHeld(dir)
		if held {
			claim.Drop(dir)
			return errInUse
		}
		return err
	})
}

// AwaitUnused gives a mount that is being torn down over a second to end, and then
// fails with EBUSY. It asks seldom, since each question may go into the kernel's log.
func AwaitUnused(ctx context.Context, isInUse func() bool) error {
	for pause := time.Millisecond; isInUse(); pause *= 4 {
		if pause > defaultTimeout {
			return errInUse
		}
		select {
		case <-time.After(pause):
		case <-ctx.Done():
			return fmt.Errorf("%w: %w", errInUse, ctx.Err())
		}
	}
	return nil
}
