package mountsys

// This file binds Linux's statmount and listmount calls, which x/sys
// lacks. They describe single mounts without reading the mount table and without
// asking the mount's filesystem.
//
// Both came in Linux 6.8 and take the unique mount ids that statx gives. ENOENT
// says that a mount has left the caller's namespace. Any other error means that
// the kernel cannot say, for example because a seccomp profile denies the call.

import (
	"errors"
	"strings"
	"unsafe"

	"golang.org/x/sys/unix"
)

// StatFields selects what to ask for. The values are linux/mount.h's STATMOUNT_*.
type StatFields uint64

// Each of these stands for the fields of MountStat that it names.
const (
	Superblock    StatFields = 0x1 // Major, Minor, Magic, SuperFlags
	Basics        StatFields = 0x2 // TableID to Master
	PropagateFrom StatFields = 0x4
	Root          StatFields = 0x8
	Mountpoint    StatFields = 0x10
	Type          StatFields = 0x20
	Options       StatFields = 0x80
	Subtype       StatFields = 0x100
	Source        StatFields = 0x200
	Supported     StatFields = 0x1000
)

// MountStat is an answer of statmount.
type MountStat struct {
	// Filled lacks both empty strings and what this kernel does not know.
	// Supported, from Linux 6.15, tells the two apart.
	Filled, Supported StatFields

	Major, Minor uint32
	Magic        uint64
	SuperFlags   uint32

	TableID, TableParent uint32 // the ids in the mount table
	Attr, Propagation    uint64
	PeerGroup, Master    uint64
	PropagateFrom        uint64

	Root, Mountpoint, Type, Subtype, Source, Options string
}

// request is struct mnt_id_req.
type request struct {
	size, _   uint32
	id, param uint64
}

// header is struct statmount. Its strings are offsets into the bytes after it.
type header struct {
	size, options        uint32
	filled               StatFields
	major, minor         uint32
	magic                uint64
	superFlags, fsType   uint32
	_, _                 uint64
	tableID, tableParent uint32
	attr, propagation    uint64
	peerGroup, master    uint64
	propagateFrom        uint64
	root, mountpoint     uint32
	_                    uint64
	subtype, source      uint32
	_                    [4]uint32
	supported            StatFields
	_                    [45]uint64
}

func call(number uintptr, req request, buffer []uint64, size int) (int, unix.Errno) {
	req.size = unix.MNT_ID_REQ_SIZE_VER0
	n, _, errno := unix.Syscall6(number, uintptr(unsafe.Pointer(&req)), uintptr(unsafe.Pointer(&buffer[0])), uintptr(size), 0, 0, 0)
	return int(n), errno
}

// Statmount describes a mount.
func Statmount(id uint64, fields StatFields) (MountStat, error) {
	buffer := make([]uint64, 512) // on the stack, and aligned for header
	for {
		_, errno := call(unix.SYS_STATMOUNT, request{id: id, param: uint64(fields)}, buffer, 8*len(buffer))
		switch errno {
		case 0:
			return decode(buffer), nil
		case unix.EOVERFLOW:
			buffer = make([]uint64, 4*len(buffer))
		default:
			return MountStat{}, errno
		}
	}
}

func decode(buffer []uint64) MountStat {
	h := (*header)(unsafe.Pointer(&buffer[0]))
	answer := unsafe.Slice((*byte)(unsafe.Pointer(h)), h.size)
	texts := string(answer[unsafe.Sizeof(*h):]) // one allocation for all of them
	text := func(field StatFields, offset uint32) string {
		if h.filled&field == 0 {
			return ""
		}
		value, _, _ := strings.Cut(texts[offset:], "\x00")
		return value
	}
	return MountStat{
		Filled: h.filled, Supported: h.supported,
		Major: h.major, Minor: h.minor, Magic: h.magic, SuperFlags: h.superFlags,
		TableID: h.tableID, TableParent: h.tableParent,
		Attr: h.attr, Propagation: h.propagation,
		PeerGroup: h.peerGroup, Master: h.master, PropagateFrom: h.propagateFrom,
		Root:       text(Root, h.root),
		Mountpoint: text(Mountpoint, h.mountpoint),
		Type:       text(Type, h.fsType),
		Subtype:    text(Subtype, h.subtype),
		Source:     text(Source, h.source),
		Options:    text(Options, h.options),
	}
}

// Listmount returns the ids of the mounts below a mount, at any depth.
func Listmount(id uint64) ([]uint64, error) {
	var ids []uint64
	req := request{id: id}
	batch := make([]uint64, 1024)
	for {
		n, errno := call(unix.SYS_LISTMOUNT, req, batch, len(batch))
		if errno != 0 {
			return nil, errno
		}
		ids = append(ids, batch[:n]...)
		if n < len(batch) {
			return ids, nil
		}
		req.param = batch[n-1]
	}
}

// A Submount is a mount below another.
type Submount struct {
	ID         uint64
	Mountpoint string
}

// Submounts is Listmount with the mount points.
func Submounts(id uint64) ([]Submount, error) {
	ids, err := Listmount(id)
	if err != nil {
		return nil, err
	}
	submounts := make([]Submount, 0, len(ids))
	for _, id := range ids {
		m, err := Statmount(id, Mountpoint)
		if errors.Is(err, unix.ENOENT) { // unmounted since
			continue
		}
		if err != nil {
			return nil, err
		}
		submounts = append(submounts, Submount{id, m.Mountpoint})
	}
	return submounts, nil
}
