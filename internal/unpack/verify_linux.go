package unpack

// This file is the writer's twin. It takes the same entries and the same decisions, and
// looks where the writer writes.
//
// A file is inspected as its entry goes by, but judged only at the end, since a later
// entry may replace it. Its data has been compared by the recipe, unless the recipe
// holds that itself; for that case each file's checksum is kept.

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/unionkit/unionkit/internal/dirfd"
	"github.com/unionkit/unionkit/internal/layer"
	"github.com/unionkit/unionkit/internal/tree"
	"github.com/unionkit/unionkit/internal/view"
)

// verifier is a tree.Store that changes nothing.
type verifier struct {
	planner
	openDirs openDirs
	mount    dirfd.Mount
	compare  comparison
	damage   damageLog
	buffer   []byte

	files  map[*tree.Node]*expectedFile
	linked []*expectedFile
	// whiteouts are those expected in the directories that the tree's Finish is in.
	whiteouts map[*tree.Node][]string
	// wrongData maps a path to what the recipe found wrong with its data.
	wrongData map[string]string
}

// expectedFile is an inode other than a directory.
type expectedFile struct {
	entry    layer.Entry // with the host's ids, and no path or data
	checksum uint32      // of the entry's stored ranges
	// first is the name under which the recipe compares its data, if any. problems are
	// those found there.
	first    *tree.Node
	problems []string
	isLinked bool
	names    []*tree.Node // that it has in the end, if isLinked
}

const expectedFileBytes = 384

// Verify compares dir with the entries that read adds to its sink. read returns what is
// wrong with the data of files, by path.
func Verify(ctx context.Context, dir string, opts Options, read func(layer.Sink) (map[string]string, error)) ([]Damage, error) {
	root, err := dirfd.OpenRoot(dir, unix.O_RDONLY)
	if err != nil {
		return nil, err
	}
	defer unix.Close(root)
	v := &verifier{
		files: map[*tree.Node]*expectedFile{}, whiteouts: map[*tree.Node][]string{},
		damage: damageLog{budget: opts.Budget, problems: map[string][]string{}}, buffer: make([]byte, holeBytes),
	}
	v.mount, err = dirfd.MountOf(dirfd.Inode{FD: root})
	if err != nil {
		return nil, err
	}
	if err := v.start(ctx, v, opts); err != nil {
		return nil, err
	}
	defer v.lowers.Close()
	v.openDirs.start(v.tree.Root(), root)
	defer v.openDirs.closeFrom(0)
	v.compare = comparison{format: opts.Format, allowed: opts.AllowLoss, maker: uint32(v.euid)}
	// Apply may have found the directory there, and left it its attributes.
	v.stateOf(v.tree.Root()).before = new(layer.Attrs)

	v.wrongData, err = read(layer.SinkFunc(v.add))
	if err == nil {
		err = v.finish()
	}
	if err != nil {
		return nil, view.WithRemedy(err)
	}
	return v.damage.sorted(), nil
}

func (v *verifier) finish() error {
	if err := v.tree.Finish(); err != nil {
		return err
	}
	for _, file := range v.linked {
		if err := v.checkLinked(file); err != nil {
			return err
		}
	}
	for path, problem := range v.wrongData {
		if v.damage.problems[path] == nil { // or the cause is known better
			if err := v.damage.add(path, problem); err != nil {
				return err
			}
		}
	}
	return v.lowers.CheckLayers()
}

func (v *verifier) MakeDir(n *tree.Node) error {
	delete(v.files, n) // a lost device
	return nil
}

func (v *verifier) Remove(n *tree.Node) error {
	if file := v.files[n]; file != nil && file.first == n {
		file.first = nil
	}
	delete(v.files, n)
	delete(v.dirs, n)
	return nil
}

func (v *verifier) MakeRoom(n *tree.Node) error { return v.Remove(n) }

// mayBeLost is for a device that Apply was allowed to leave out. The tree is told that it
// did, so that it plans the whiteout, and the disk then says which it was.
func (v *verifier) mayBeLost(file *expectedFile) bool {
	return isDevice(file.entry.Type) && v.opts.AllowLoss&Devices != 0
}

func (v *verifier) Create(n *tree.Node, e *layer.Entry) (lost bool, err error) {
	attrs, err := v.hostAttrs(n, e.Type, e.Attrs)
	if err != nil {
		return false, err
	}
	file, err := v.expect(n, e, attrs)
	if err != nil {
		return false, err
	}
	if e.Size > 0 {
		sum := crc32.New(castagnoli)
		if _, err := io.CopyBuffer(sum, e.Data, v.buffer); err != nil {
			return false, err
		}
		file.checksum = sum.Sum32()
	}
	if e.Kind != layer.Ordinary || v.mayBeLost(file) {
		return v.mayBeLost(file), nil
	}
	file.first = n
	file.problems, _, err = v.checkFile(n, file, false)
	return false, err
}

func (v *verifier) expect(n *tree.Node, e *layer.Entry, attrs layer.Attrs) (*expectedFile, error) {
	file := &expectedFile{entry: layer.Entry{
		Type: e.Type, Size: e.Size, Link: strings.Clone(e.Link), Attrs: attrs, DevMajor: e.DevMajor, DevMinor: e.DevMinor,
		Sparse: e.Sparse, Extents: slices.Clone(e.Extents),
	}}
	v.files[n] = file
	const extentBytes = 16
	return file, v.opts.Budget.AddBytes(expectedFileBytes + len(e.Link) + layer.XattrFootprint(attrs.Xattrs) + extentBytes*len(e.Extents))
}

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

func (v *verifier) Link(target, n *tree.Node) error {
	file := v.files[target]
	if !file.isLinked {
		file.isLinked = true
		v.linked = append(v.linked, file)
	}
	err := v.Remove(n)
	v.files[n] = file
	return err
}

func (v *verifier) CopyUp(n *tree.Node, lower tree.Lower) error {
	source := fileOf(lower)
	attrs, err := v.lowerAttrs(n, source)
	if err != nil {
		return err
	}
	file, err := v.expect(n, &source.Entry, attrs)
	if err != nil || source.Size == 0 {
		return err
	}
	fd, err := v.lowers.OpenData(source)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	file.entry.Sparse, file.entry.Extents = true, slices.Collect(dataExtents(fd, 0, source.Size))
	file.checksum, err = v.checksum(fd, &file.entry)
	return err
}

// checkFile returns what is wrong at n, and the inode that is there.
func (v *verifier) checkFile(n *tree.Node, file *expectedFile, withData bool) (problems []string, _ dirfd.ID, _ error) {
	found, err := v.inspect(n.Parent(), n.Name())
	if err != nil || found == nil {
		return []string{missing}, dirfd.ID{}, err
	}
	want := &file.entry
	problems, err = v.differences(want, found)
	sameShape := found.Type == want.Type && found.Size == want.Size
	if err != nil || !sameShape || want.Size == 0 || !withData && !want.Sparse {
		return problems, found.id, err
	}
	fd, err := dirfd.OpenQuietly(found.inode.FD, found.inode.Name, 0)
	if err != nil {
		return nil, dirfd.ID{}, err
	}
	defer unix.Close(fd)
	same, err := v.holesAreZero(fd, want)
	if same && withData {
		var checksum uint32
		checksum, err = v.checksum(fd, want)
		same = checksum == file.checksum
	}
	if !same {
		problems = append(problems, layer.OtherContents)
	}
	return problems, found.id, err
}

const missing = "it is missing"

// differences refuses to take an xattr that the caller cannot see for one that is gone.
func (v *verifier) differences(want *layer.Entry, found *foundInode) ([]string, error) {
	problems := v.compare.inodes(want, &found.Entry)
	isTrusted := func(x layer.Xattr) bool { return strings.HasPrefix(x.Name, "trusted.") }
	if len(problems) > 0 && v.opts.AllowLoss&Xattrs == 0 && slices.ContainsFunc(want.Xattrs, isTrusted) {
		return problems, view.CheckTrustedXattrs()
	}
	return problems, nil
}

// checkLinked checks each name of a file, and that they are one inode.
func (v *verifier) checkLinked(file *expectedFile) error {
	needsData := !slices.Contains(file.names, file.first)
	var inodes []dirfd.ID // in the order of their first names
	paths := map[dirfd.ID][]string{}
	for _, n := range file.names {
		path := n.Path()
		problems, id, err := v.checkFile(n, file, needsData)
		if err != nil {
			return layer.EntryError(path, err)
		}
		if err := v.damage.add(path, problems...); err != nil {
			return err
		}
		if slices.Contains(problems, missing) {
			continue
		}
		if slices.Contains(problems, layer.OtherContents) {
			v.wrongData[path] = layer.OtherContents
		}
		if paths[id] == nil {
			inodes = append(inodes, id)
		}
		paths[id] = append(paths[id], path)
		needsData = needsData && len(problems) > 0 && !slices.Contains(problems, layer.OtherContents)
	}
	if len(inodes) == 0 {
		return nil
	}
	original := slices.MaxFunc(inodes, func(a, b dirfd.ID) int { return cmp.Compare(len(paths[a]), len(paths[b])) })
	for _, id := range inodes {
		v.shareWrongData(paths[id])
		for _, path := range paths[id] {
			if id == original {
				break
			}
			if err := v.damage.add(path, fmt.Sprintf("it is no longer a hard link to %q", paths[original][0])); err != nil {
				return err
			}
		}
	}
	return nil
}

// shareWrongData is for the names of one inode, whose data was read under one of them.
func (v *verifier) shareWrongData(paths []string) {
	problem := ""
	for _, path := range paths {
		problem = cmp.Or(problem, v.wrongData[path])
	}
	for _, path := range paths {
		if problem != "" {
			v.wrongData[path] = problem
		}
	}
}

// foundInode is what is on the disk, with its xattrs as they are stored.
type foundInode struct {
	layer.Entry
	id    dirfd.ID
	inode dirfd.Inode // valid until another directory is inspected
}

// inspect describes a name in dir, or with no name dir itself. It returns nil if there is
// no such name, or no such directory.
func (v *verifier) inspect(dir *tree.Node, name string) (*foundInode, error) {
	opened, err := v.openDirs.open(dir)
	if isAbsent(err) {
		return nil, nil
	}
	if err != nil {
		return nil, err
	}
	return v.inspectInode(dirfd.Inode{FD: opened.fd, Name: name})
}

func isAbsent(err error) bool {
	return errors.Is(err, unix.ENOENT) || errors.Is(err, unix.ENOTDIR) || errors.Is(err, unix.ELOOP) || errors.Is(err, unix.ENAMETOOLONG)
}

func (v *verifier) inspectInode(inode dirfd.Inode) (*foundInode, error) {
	st, err := v.mount.StatWithin(inode)
	if isAbsent(err) {
		return nil, nil
	}
	if err != nil {
		return nil, err
	}
	found := &foundInode{id: dirfd.IDOf(&st), inode: inode}
	if st.Mode&unix.S_IFMT == unix.S_IFREG { // listing xattrs by name goes through /proc, which takes longer than this
		if fd, err := dirfd.OpenQuietly(inode.FD, inode.Name, 0); err == nil {
			defer unix.Close(fd)
			inode = dirfd.Inode{FD: fd}
		}
	}
	found.Entry, err = view.InspectStored(inode, &st, v.opts.Budget.Limits)
	for _, x := range found.Xattrs {
		err = cmp.Or(err, x.Err)
	}
	return found, err
}

// checksum reads the ranges of a file that an entry stores.
func (v *verifier) checksum(fd int, e *layer.Entry) (sum uint32, _ error) {
	for ranges := e.StoredRanges(); !ranges.Done(); {
		offset, length := ranges.Take(len(v.buffer))
		if err := cmp.Or(v.ctx.Err(), dirfd.ReadFull(fd, v.buffer[:length], offset)); err != nil {
			return 0, err
		}
		sum = crc32.Update(sum, castagnoli, v.buffer[:length])
	}
	return sum, nil
}

// holesAreZero reads the rest of the file, where a recipe has nothing to compare.
func (v *verifier) holesAreZero(fd int, e *layer.Entry) (bool, error) {
	if !e.Sparse {
		return true, nil
	}
	start := int64(0)
	for _, stored := range append(slices.Clip(e.Extents), layer.Extent{Offset: e.Size}) {
		for data := range dataExtents(fd, start, stored.Offset) {
			isZero, err := v.isZero(fd, data)
			if !isZero {
				return false, err
			}
		}
		start = stored.Offset + stored.Length
	}
	return true, nil
}

func (v *verifier) isZero(fd int, data layer.Extent) (bool, error) {
	for data.Length > 0 {
		part := v.buffer[:min(data.Length, holeBytes)]
		err := cmp.Or(v.ctx.Err(), dirfd.ReadFull(fd, part, data.Offset))
		if err != nil || !bytes.Equal(part, zeros[:len(part)]) {
			return false, err
		}
		data.Offset += holeBytes
		data.Length -= holeBytes
	}
	return true, nil
}
