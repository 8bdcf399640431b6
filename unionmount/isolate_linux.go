package unionmount

import (
	"errors"
	"fmt"
	"io/fs"
	"slices"

	mobymount "github.com/moby/sys/mount"
	"golang.org/x/sys/unix"

	"github.com/unionkit/unionkit/internal/mountsys"
	"github.com/unionkit/unionkit/procmounts"
)

func isolateDir(dir string, propagation Propagation) error {
	setPropagation, ok := map[Propagation]func(string) error{
		Private: mobymount.MakePrivate,
		Slave:   mobymount.MakeSlave,
		Shared:  mobymount.MakeShared,
	}[propagation]
	if !ok {
		return fmt.Errorf("unknown propagation %d: %w", propagation, fs.ErrInvalid)
	}
	dir, err := mountsys.Resolve(dir)
	if err != nil {
		return err
	}
	mounts, err := procmounts.Under(dir)
	if err != nil {
		return err
	}
	if len(mounts) > 0 {
		if !slices.ContainsFunc(mounts, func(m *procmounts.Info) bool { return m.Mountpoint == dir }) {
			return fmt.Errorf("it would hide the mount at %s; unmount that first: %w", mounts[0].Mountpoint, unix.EBUSY)
		}
		return setPropagation(dir)
	}
	if err := mobymount.Mount(dir, dir, "none", "bind"); err != nil {
		return err
	}
	// A bind mount starts as a peer of a shared parent, to which every mount
	// under it would be copied.
	err = mobymount.MakeSlave(dir)
	if err == nil {
		err = setPropagation(dir)
	}
	if err != nil {
		return errors.Join(err, umount2(dir, true))
	}
	return nil
}
