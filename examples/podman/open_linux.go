package podman

import (
	"cmp"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"github.com/sirupsen/logrus"
	graphdriver "go.podman.io/storage/drivers"
	"go.podman.io/storage/drivers/quota"
	"go.podman.io/storage/pkg/ioutils"

	"github.com/unionkit/unionkit/examples/internal/hostmount"
	"github.com/unionkit/unionkit/examples/internal/layerstore"
	"github.com/unionkit/unionkit/overlay"
	"github.com/unionkit/unionkit/unionmount"
	"github.com/unionkit/unionkit/whiteout"
)

// open opens the stock driver's store, unless an earlier release has left one of its own.
func open(name string, options graphdriver.Options) (*driver, error) {
	c, err := parseConfig(options)
	if err != nil {
		return nil, err
	}
	home := filepath.Join(options.Root, name)
	if name != stockName && !layerstore.Used(home) {
		home = filepath.Join(options.Root, stockName)
		if err := errors.Join(shareRecords(options.Root, "layers", "images", "containers"), shareRecords(options.RunRoot, "layers", "containers", "locks")); err != nil {
			return nil, err
		}
	}
	if err := os.MkdirAll(home, 0o711); err != nil {
		return nil, err
	}
	if err := manageReserve(home); err != nil {
		logrus.WithError(err).Debug("No space is set aside for a full disk")
	}
	d := &driver{config: c, name: name, store: &layerstore.Store{
		Dir: home, RunDir: filepath.Join(options.RunRoot, stockName), RootMode: 0o555, NoSync: c.noSync,
	}}
	d.features, err = probeOnce(home, filepath.Join(options.RunRoot, "unionkit-features.json"))
	if err != nil {
		return nil, err
	}
	if err := d.borrowImageStores(options.RunRoot); err != nil {
		return nil, err
	}
	if err := d.openStore(); err != nil {
		return nil, err
	}
	if err := d.checkOptions(); err != nil {
		return nil, err
	}
	if err := d.store.Sweep(ctx); err != nil {
		logrus.WithError(err).Warn("Could not delete what a killed process has left")
	}
	return d, d.isolateHome()
}

// shareRecords makes podman find the stock driver's records in dir under our name too.
func shareRecords(dir string, kinds ...string) error {
	for _, kind := range kinds {
		if err := os.MkdirAll(filepath.Join(dir, stockName+"-"+kind), 0o700); err != nil {
			return err
		}
		if err := alias(dir, kind, stockName+"-"+kind); err != nil {
			return err
		}
	}
	return nil
}

// alias makes the name that podman gives to our records of one kind lead to target.
func alias(dir, kind, target string) error {
	link := filepath.Join(dir, Name+"-"+kind)
	err := os.Symlink(target, link)
	if current, _ := os.Readlink(link); current == target { // if unreadable, it differs
		return nil
	}
	if errors.Is(err, fs.ErrExist) {
		return fmt.Errorf("%s is in the way of a link to %s: %w", link, target, err)
	}
	return err
}

// borrowImageStores finds the layers of the additional image stores. podman looks for
// their records under the driver's name, and the stores may be read-only. So under
// our own name it gets a directory of links in place of each.
func (d *driver) borrowImageStores(runRoot string) error {
	for _, store := range d.imageStores {
		d.store.Borrowed = append(d.store.Borrowed, filepath.Join(store, stockName))
		if d.name == stockName {
			d.recordStores = append(d.recordStores, store)
			continue
		}
		links := filepath.Join(runRoot, "unionkit-stores", fmt.Sprintf("%x", sha256.Sum256([]byte(store))))
		if err := os.MkdirAll(links, 0o700); err != nil {
			return err
		}
		filled := true
		for _, kind := range []string{"layers", "images"} {
			records := filepath.Join(store, stockName+"-"+kind)
			if err := alias(links, kind, records); err != nil {
				return err
			}
			_, err := os.Stat(records)
			filled = filled && !errors.Is(err, fs.ErrNotExist)
		}
		if filled { // distributions list a store that nothing has been put in
			d.recordStores = append(d.recordStores, links)
		}
	}
	return nil
}

// openStore chooses between the kernel and fuse-overlayfs. As in the stock driver, a
// file says that fuse-overlayfs has served the store, whose layers the kernel would
// misread from then on.
func (d *driver) openStore() error {
	flag := filepath.Join(d.store.Dir, ".has-mount-program")
	text, err := os.ReadFile(flag)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	flagged := strings.TrimSpace(string(text))
	if flagged == "true" && d.mountProgram == "" {
		if err := d.set("mount_program", "fuse-overlayfs"); err != nil {
			return fmt.Errorf("%s says that the store needs a mount_program: %w", flag, err)
		}
	}
	format, base, err := d.features.Recommend()
	if err != nil && d.mountProgram != "" && d.features.FUSEFormat != "" { // it may be outside $PATH
		format, err = d.features.FUSEFormat, nil
	}
	if err != nil {
		return err
	}
	base.FUSEProgram = cmp.Or(d.mountProgram, base.FUSEProgram)
	d.base, d.store.FUSE = base, base.FUSEProgram != ""
	d.store.Format, err = whiteout.ParseFormat(format)
	if err != nil {
		return err
	}
	if flagged == "true" { // which is how the stock driver has written such a store
		d.store.Format = whiteout.AUFS
	}
	d.defaults, err = d.settings(d.mountOptions)
	if err != nil {
		return fmt.Errorf("option mountopt: %w", err)
	}
	d.store.ReadOnly = func(layers []string) unionmount.Stack {
		stack := d.defaults
		stack.Lowers = layers
		return stack
	}
	if err := d.store.Open(ctx); err != nil {
		return err
	}
	if now := strconv.FormatBool(d.store.FUSE); now != flagged {
		if err := os.WriteFile(flag, []byte(now), 0o600); !errors.Is(err, syscall.ENOSPC) {
			return err
		}
	}
	return nil
}

// settings turns mount options into a stack without directories.
func (d *driver) settings(options []string) (overlay.Stack, error) {
	options = hostmount.Split(options)
	// Distributions ship metacopy=on for everyone, and count on the driver to drop it.
	lacksMetacopy := d.store.FUSE || d.base.UserXattr || errors.Is(d.features.Metacopy, errors.ErrUnsupported)
	if i := slices.Index(options, "metacopy=on"); i >= 0 && lacksMetacopy {
		logrus.Info("Mounting without metacopy=on, which needs root and the kernel's overlay")
		options = slices.Delete(options, i, i+1)
	}
	if i := slices.Index(options, "fsync=0"); i >= 0 && d.store.FUSE {
		options[i] = "volatile" // fuse-overlayfs has both names for it
	}
	return hostmount.Settings(d.base, d.features.Defaults, options)
}

// checkOptions refuses now what would fail every container.
func (d *driver) checkOptions() error {
	if d.quota != (quota.Quota{}) {
		if _, err := quota.NewControl(d.store.Dir); err != nil && !errors.Is(err, syscall.ENOSPC) {
			return fmt.Errorf("options size and inodes need project quotas in %s: %w", d.store.Dir, err)
		}
	}
	// Every command opens the store, so the usual options are spared the trial.
	unusual := len(d.defaults.Options) > 0 || d.defaults.Index || d.defaults.Xino != overlay.XinoDefault ||
		d.defaults.RedirectDir != overlay.RedirectOff && (d.store.FUSE || d.features.RedirectDir != nil)
	if !unusual {
		return nil
	}
	temp, err := d.store.NewTemp()
	if errors.Is(err, syscall.ENOSPC) {
		return nil
	}
	if err != nil {
		return err
	}
	if err = hostmount.Try(ctx, temp.Dir, d.defaults); err != nil {
		err = fmt.Errorf("option mountopt=%s: %w", strings.Join(d.mountOptions, ","), err)
	}
	return errors.Join(err, temp.Remove(ctx))
}

// isolateHome keeps the containers' mounts out of other mount namespaces.
func (d *driver) isolateHome() error {
	if d.skipMountHome {
		return nil
	}
	err := unionmount.IsolateDir(d.store.Dir, unionmount.Private)
	if errors.Is(err, syscall.EBUSY) { // containers from before the option was changed would be hidden
		return nil
	}
	return err
}

// probeOnce saves each podman command a probe. The file is in the run directory,
// which a reboot empties, so it does not outlive the kernel that it describes.
func probeOnce(home, file string) (overlay.Features, error) {
	var features overlay.Features
	saved, err := os.ReadFile(file)
	if err == nil && json.Unmarshal(saved, &features) == nil && settled(features) {
		return features, nil
	}
	features, err = overlay.Probe(ctx, home)
	if err != nil || !settled(features) {
		return features, err
	}
	saved, err = json.Marshal(features)
	if err == nil {
		err = ioutils.AtomicWriteFile(file, saved, 0o600)
	}
	if err != nil {
		logrus.WithError(err).Debug("The next command will probe again")
	}
	return features, nil
}

// settled reports whether features are worth keeping. A passing trouble, such as a
// full disk, must not last until the next boot.
func settled(features overlay.Features) bool {
	_, _, err := features.Recommend()
	return err == nil && !slices.ContainsFunc([]error{features.Volatile, features.Metacopy, features.RedirectDir, features.IDMap}, func(answer error) bool {
		return answer != nil && !errors.Is(answer, errors.ErrUnsupported)
	})
}
