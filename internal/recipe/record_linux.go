package recipe

import (
	"bytes"
	"context"
	"errors"
	"hash/crc32"
	"io"
	"math"
	"os"
	"sort"
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/unionkit/unionkit/internal/dirfd"
	"github.com/unionkit/unionkit/internal/layer"
	"github.com/unionkit/unionkit/internal/tarstream"
)

// A later entry can replace a file whose ranges have been recorded already. So the
// Recorder writes a draft, and replaced files are set aside, not deleted. At the end
// it copies the draft out, with the bytes of those files in place of their ranges.
// That keeps the recipe in the order of the tar, and Reassemble free of any need to
// look ahead.

const (
	// scratchName is a directory in the layer's root, with a name that no entry can
	// have. It holds what was set aside, and the draft once that is large.
	scratchName   = layer.BookkeepingPrefix + "recipe"
	draftInMemory = 1 << 20
)

// Recorder is an io.Writer for every byte of a tar, in order. The caller must
// call Close.
type Recorder struct {
	ctx    context.Context
	root   int
	budget *layer.Budget

	blocks    *blockWriter
	draftTail bytes.Buffer
	draftFile *os.File // holds the start of the draft; nil until needed
	scratch   int      // -1 until needed

	literal []byte       // bytes that have no record yet
	run     record       // a range that may still grow
	ranges  layer.Ranges // of the file whose data is going by
	files   int64

	setAside     map[string][]asideItem // by the path that they had, oldest first
	setAsideNext int
}

// asideItem is a file or directory that has been moved to the scratch directory.
type asideItem struct {
	number      int   // its name there
	filesBefore int64 // how many files had been recorded
}

// NewRecorder returns a Recorder for the layer that is built in the open directory root.
func NewRecorder(ctx context.Context, root int, budget *layer.Budget) (*Recorder, error) {
	r := &Recorder{ctx: ctx, root: root, budget: budget, scratch: -1, setAside: map[string][]asideItem{}}
	var err error
	r.blocks, err = newBlockWriter(&r.draftTail)
	return r, err
}

// ExpectFile says that the next bytes are e's data, which is stored at path.
func (r *Recorder) ExpectFile(path func() string, e *layer.Entry) error {
	r.ranges = e.StoredRanges()
	if r.ranges.Done() {
		return nil
	}
	if err := r.endLiteral(); err != nil {
		return err
	}
	// Through symlinks, a short name can stand for a path of any length.
	stored := path()
	if err := layer.CheckPath(stored, r.budget.Limits); err != nil {
		return err
	}
	r.files++
	return r.add(&record{kind: kindFile, text: []byte(stored), size: e.Size})
}

func (r *Recorder) Write(p []byte) (int, error) {
	for rest := p; len(rest) > 0; {
		write := r.writeRange
		if r.ranges.Done() {
			write = r.writeLiteral
		}
		n, err := write(rest)
		if err != nil {
			return 0, err
		}
		rest = rest[n:]
	}
	return len(p), nil
}

func (r *Recorder) writeLiteral(p []byte) (int, error) {
	n := min(len(p), maxRun-len(r.literal))
	r.literal = append(r.literal, p[:n]...)
	if len(r.literal) < maxRun {
		return n, nil
	}
	return n, r.endLiteral()
}

func (r *Recorder) endLiteral() error {
	if len(r.literal) == 0 {
		return nil
	}
	literal := record{kind: kindLiteral, text: r.literal}
	r.literal = r.literal[:0]
	return r.add(&literal)
}

func (r *Recorder) writeRange(p []byte) (int, error) {
	offset, n := r.ranges.Take(min(len(p), maxRun-int(r.run.size)))
	if r.run.size == 0 {
		r.run = record{kind: kindRange, offset: offset}
	}
	r.run.size += int64(n)
	r.run.crc = crc32.Update(r.run.crc, castagnoli, p[:n])
	if r.run.size < maxRun && !r.ranges.AtEndOfRange() {
		return n, nil
	}
	run := r.run
	r.run = record{}
	return n, r.add(&run)
}

func (r *Recorder) add(next *record) error {
	if err := r.blocks.add(next); err != nil || r.draftTail.Len() < draftInMemory {
		return err
	}
	if r.draftFile == nil {
		if err := r.openScratch(); err != nil {
			return err
		}
		fd, err := dirfd.Open(r.scratch, "draft", unix.O_RDWR|unix.O_CREAT|unix.O_EXCL, 0o600)
		if err != nil {
			return err
		}
		r.draftFile = os.NewFile(uintptr(fd), "the recipe's draft")
	}
	_, err := r.draftTail.WriteTo(r.draftFile)
	return err
}

func (r *Recorder) openScratch() error {
	if r.scratch >= 0 {
		return nil
	}
	if err := unix.Mkdirat(r.root, scratchName, 0o700); err != nil {
		return os.NewSyscallError("mkdirat", err)
	}
	if _, err := (dirfd.Inode{FD: r.root, Name: scratchName}).Grant(0o700); err != nil { // whatever the umask
		return err
	}
	fd, err := dirfd.OpenDir(r.root, scratchName)
	if err == nil {
		r.scratch = fd
	}
	return err
}

// SetAside takes a file or directory, if there is one, away from its path.
func (r *Recorder) SetAside(path string, inode dirfd.Inode) error {
	if err := r.openScratch(); err != nil {
		return err
	}
	err := unix.Renameat(inode.FD, inode.Name, r.scratch, strconv.Itoa(r.setAsideNext))
	if errors.Is(err, unix.ENOENT) {
		return nil
	}
	if err != nil {
		return os.NewSyscallError("renameat", err)
	}
	r.setAside[path] = append(r.setAside[path], asideItem{number: r.setAsideNext, filesBefore: r.files})
	r.setAsideNext++
	const itemBytes = 128
	return r.budget.AddBytes(itemBytes + len(path))
}

// asidePath returns where the nth recorded file is if it has been set aside, or
// else "". It went with the first item since that was its path or a parent.
func (r *Recorder) asidePath(nth int64, path string) string {
	first, found := r.setAsideNext, ""
	for dir := path; dir != ""; dir, _ = layer.Split(dir) {
		items := r.setAside[dir]
		i := sort.Search(len(items), func(i int) bool { return items[i].filesBefore >= nth })
		if i < len(items) && items[i].number < first {
			first = items[i].number
			found = layer.Join(scratchName, strconv.Itoa(first)) + path[len(dir):]
		}
	}
	return found
}

// Finish writes the recipe, once every file is on disk, and leaves nothing of its
// own in the directory.
func (r *Recorder) Finish(w io.Writer, tarSize int64, digest []byte) error {
	if err := errors.Join(r.endLiteral(), r.blocks.flush()); err != nil {
		return err
	}
	draft := io.Reader(&r.draftTail)
	if r.draftFile != nil {
		draft = io.MultiReader(io.NewSectionReader(r.draftFile, 0, math.MaxInt64), draft)
	}
	draft = tarstream.WithContext(r.ctx, draft)
	if err := layer.Write(w, []byte(magic)); err != nil {
		return err
	}
	r.blocks.w = w
	if err := errors.Join(r.blocks.add(&record{kind: kindTar, size: tarSize, text: digest}), r.blocks.flush()); err != nil {
		return err
	}
	var err error
	if len(r.setAside) == 0 {
		_, err = io.CopyBuffer(struct{ io.Writer }{w}, draft, make([]byte, 64<<10))
	} else {
		err = r.rewrite(draft)
	}
	if err != nil || r.scratch < 0 {
		return err
	}
	r.Close()
	return dirfd.RemoveAll(r.ctx, r.root, r.root, scratchName)
}

// openAside opens a file that was set aside, even if its mode shuts out the ordinary
// user who has just made it. The mode is put back, since the file may have other names.
func (r *Recorder) openAside(files *files, path string, size int64) error {
	denied := files.open(path, size)
	if !errors.Is(denied, unix.EACCES) {
		return denied
	}
	inode := dirfd.Inode{FD: r.root, Name: path}
	st, err := inode.Stat()
	if err != nil {
		return denied
	}
	if _, err := inode.Grant(unix.S_IRUSR); err != nil {
		return err
	}
	return errors.Join(files.open(path, size), inode.Chmod(st.Mode&0o7777))
}

// rewrite copies the draft, with the bytes of the files that were set aside.
func (r *Recorder) rewrite(draft io.Reader) error {
	records, err := newBlockReader(draft)
	if err != nil {
		return err
	}
	files, err := openFiles(r.ctx, dirfd.Path(r.root))
	if err != nil {
		return err
	}
	defer files.close()
	var nth int64
	var asidePath string // of the current file
	buffer := make([]byte, maxRun)
	for {
		next, err := records.next()
		if err == io.EOF {
			return r.blocks.flush()
		}
		if err == nil && next.kind == kindFile {
			nth++
			asidePath = r.asidePath(nth, string(next.text))
		}
		switch {
		case err != nil:
		case next.kind == kindLiteral || asidePath == "":
			err = r.blocks.add(&next)
		case next.kind == kindFile:
			err = r.openAside(files, asidePath, next.size)
		default:
			literal := record{kind: kindLiteral, text: buffer[:next.size]}
			err = files.read(literal.text, &next)
			if err == nil {
				err = r.blocks.add(&literal)
			}
		}
		if err != nil {
			return err
		}
	}
}

// Close releases the descriptors. After an error the caller removes the directory.
func (r *Recorder) Close() {
	if r.draftFile != nil {
		r.draftFile.Close()
		r.draftFile = nil
	}
	if r.scratch >= 0 {
		unix.Close(r.scratch)
		r.scratch = -1
	}
}
