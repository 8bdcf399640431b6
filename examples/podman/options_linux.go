package podman

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/docker/go-units"
	graphdriver "go.podman.io/storage/drivers"
	"go.podman.io/storage/drivers/quota"
	"go.podman.io/storage/pkg/parsers"
)

// config holds the options of the stock driver. The README says what each does.
type config struct {
	mountProgram      string
	mountOptions      []string
	imageStores       []string
	ignoreChownErrors bool
	skipMountHome     bool
	quota             quota.Quota
	noSync, syncAll   bool
}

var errNotOffered = errors.New("the unionkit driver does not have this feature; remove the option, or use the stock driver")

func parseConfig(options graphdriver.Options) (config, error) {
	var c config
	if options.ImageStore != "" {
		return c, fmt.Errorf("setting imagestore = %q: %w", options.ImageStore, errNotOffered)
	}
	for _, option := range options.DriverOptions {
		if err := c.parse(option); err != nil {
			return c, fmt.Errorf("option %q: %w", option, err)
		}
	}
	return c, nil
}

func (c *config) parse(option string) error {
	key, value, err := parsers.ParseKeyValueOpt(option)
	if err != nil {
		return err
	}
	owner, name, hasOwner := strings.Cut(strings.ToLower(key), ".")
	switch {
	case !hasOwner:
		return c.set(owner, value)
	case slices.Contains([]string{"", Name, stockName, "overlay2"}, owner):
		return c.set(name, value)
	case slices.Contains([]string{"btrfs", "vfs", "zfs"}, owner): // storage.conf gives each driver the options of all
		return nil
	}
	return fmt.Errorf("there is no driver %q", owner)
}

func (c *config) set(name, value string) (err error) {
	switch name {
	case "mount_program":
		c.mountProgram = value
		if value != "" {
			_, err = exec.LookPath(value)
		}
	case "mountopt":
		c.mountOptions = strings.Split(value, ",")
	case "imagestore", "additionalimagestore":
		err = c.addImageStores(value)
	case "ignore_chown_errors":
		c.ignoreChownErrors, err = strconv.ParseBool(value)
	case "skip_mount_home":
		c.skipMountHome, err = strconv.ParseBool(value)
	case "size", "inodes":
		err = setQuota(&c.quota, name, value)
	case "sync":
		var mode graphdriver.SyncMode
		mode, err = graphdriver.ParseSyncMode(value)
		c.noSync, c.syncAll = mode == graphdriver.SyncModeNone && value != "", mode == graphdriver.SyncModeFilesystem
	case "override_kernel_check": // neither driver goes by the kernel's version
	case "use_composefs":
		var wanted bool
		if wanted, err = strconv.ParseBool(value); wanted {
			err = errNotOffered
		}
	case "additionallayerstore", "force_mask":
		if value != "" {
			err = errNotOffered
		}
	default:
		err = errors.New("there is no such option")
	}
	return err
}

func (c *config) addImageStores(list string) error {
	for store := range strings.FieldsFuncSeq(list, func(r rune) bool { return r == ',' }) {
		info, err := os.Stat(store)
		if err != nil {
			return err
		}
		if !filepath.IsAbs(store) || !info.IsDir() {
			return fmt.Errorf("%s is not the absolute path of a directory", store)
		}
		c.imageStores = append(c.imageStores, filepath.Clean(store))
	}
	return nil
}

func setQuota(limits *quota.Quota, name, value string) (err error) {
	switch name {
	case "size":
		var size int64
		size, err = units.RAMInBytes(value)
		limits.Size = uint64(size)
	case "inodes":
		limits.Inodes, err = strconv.ParseUint(value, 10, 64)
	default:
		err = errors.New("a layer's only options are size and inodes")
	}
	return err
}
