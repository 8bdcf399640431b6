package main

import (
	"context"
	"debug/elf"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
)

// wantedModules are loaded if the kernel has them as modules. The filesystems need a
// crc32c without naming it as a dependency.
var wantedModules = []string{"virtio_pci", "virtio_blk", "crc32c_generic", "ext4", "xfs", "btrfs", "loop", "overlay", "fuse", "aufs"}

// initScript moves to the disk because the initial root is a ramfs, on which
// neither union filesystem works.
const initScript = `#!/busybox sh
for module in %s; do /busybox insmod /$module.ko; done
/busybox mkdir -p /dev /disk
/busybox mount -t devtmpfs dev /dev
/busybox mount -t ext4 /dev/vda /disk
exec /busybox switch_root /disk /bin/busybox sh /run-tests
`

func findBusybox() (string, error) {
	path, err := exec.LookPath("busybox")
	if err != nil {
		return "", fmt.Errorf("%w (Debian has it in busybox-static)", err)
	}
	program, err := elf.Open(path)
	if err != nil {
		return "", err
	}
	defer program.Close()
	if program.Section(".interp") != nil {
		return "", fmt.Errorf("%s is dynamically linked (Debian has busybox-static)", path)
	}
	return path, nil
}

func makeInitrd(ctx context.Context, image, busybox, moduleDir string) error {
	root := image + ".d"
	if err := copyTree(ctx, busybox, filepath.Join(root, "busybox")); err != nil {
		return err
	}
	modules, err := copyModules(ctx, root, busybox, moduleDir)
	if err != nil {
		return err
	}
	script := fmt.Sprintf(initScript, strings.Join(modules, " "))
	if err := os.WriteFile(filepath.Join(root, "init"), []byte(script), 0o755); err != nil {
		return err
	}
	names := "init\nbusybox\n"
	for _, module := range modules {
		names += module + ".ko\n"
	}
	cpio := exec.CommandContext(ctx, busybox, "cpio", "-o", "-H", "newc")
	cpio.Dir, cpio.Stdin = root, strings.NewReader(names)
	archive, err := output(cpio)
	if err != nil {
		return err
	}
	return os.WriteFile(image, archive, 0o644)
}

// copyModules puts the wanted modules and their dependencies into root, and
// returns their names in loading order. A kernel package that is only unpacked
// has no modules.dep, so the dependencies come from the modules themselves.
func copyModules(ctx context.Context, root, busybox, moduleDir string) ([]string, error) {
	if moduleDir == "" {
		return nil, nil
	}
	files, err := findModules(moduleDir)
	if err != nil {
		return nil, err
	}
	var (
		order []string
		add   func(names []string) error
	)
	add = func(names []string) error {
		for _, name := range names {
			name = strings.ReplaceAll(name, "-", "_")
			file, ok := files[name]
			if !ok || slices.Contains(order, name) {
				continue
			}
			dependencies, err := copyModule(ctx, busybox, file, filepath.Join(root, name+".ko"))
			if err != nil {
				return fmt.Errorf("module %s: %w", file, err)
			}
			if err := add(dependencies); err != nil {
				return err
			}
			order = append(order, name)
		}
		return nil
	}
	err = add(wantedModules)
	return order, err
}

func findModules(dir string) (map[string]string, error) {
	files := make(map[string]string)
	err := filepath.WalkDir(dir+"/", func(path string, _ fs.DirEntry, err error) error {
		name, isModule := strings.CutSuffix(strings.TrimSuffix(filepath.Base(path), ".xz"), ".ko")
		if isModule {
			files[strings.ReplaceAll(name, "-", "_")] = path
		}
		return err
	})
	if err == nil && len(files) == 0 {
		err = fmt.Errorf("no .ko or .ko.xz files under %s", dir)
	}
	return files, err
}

func copyModule(ctx context.Context, busybox, from, to string) (dependencies []string, err error) {
	reader := "cat"
	if strings.HasSuffix(from, ".xz") {
		reader = "xzcat"
	}
	code, err := output(exec.CommandContext(ctx, busybox, reader, "--", from))
	if err != nil {
		return nil, err
	}
	if err := os.WriteFile(to, code, 0o644); err != nil {
		return nil, err
	}
	module, err := elf.Open(to)
	if err != nil {
		return nil, err
	}
	defer module.Close()
	section := module.Section(".modinfo")
	if section == nil {
		return nil, errors.New("no .modinfo section")
	}
	info, err := section.Data()
	for field := range strings.SplitSeq(string(info), "\x00") {
		key, list, _ := strings.Cut(field, "=")
		if key == "depends" {
			dependencies = strings.Split(list, ",")
		}
	}
	return dependencies, err
}
