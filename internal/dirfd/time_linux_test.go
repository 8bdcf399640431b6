package dirfd

import (
	"errors"
	"math"
	"testing"
	"time"

	"golang.org/x/sys/unix"
	"gotest.tools/v3/assert"

	"github.com/unionkit/unionkit/internal/testenv"
)

func TestTimesAfter2038(t *testing.T) {
	late := time.Date(2100, 1, 2, 3, 4, 5, 6, time.UTC)
	roundTrip := func(t *testing.T) time.Time {
		dir := testenv.TempDir(t)
		testenv.Tmpfs(t, dir, "") // whose own range is wide enough
		touch(t, dir+"/file")
		inode := Inode{open(t, dir), "file"}
		assert.NilError(t, inode.SetTimes(late, late))
		st, err := inode.Stat()
		assert.NilError(t, err)
		return inode.ModTime(&st)
	}
	clamped := time.Unix(math.MaxInt32, 0)
	want := late
	if err := (Inode{FD: -1}).utimensat(sysUtimensat64, nil); errors.Is(err, unix.ENOSYS) {
		want = clamped
	}
	assert.DeepEqual(t, roundTrip(t), want)

	if hasShortTimes {
		t.Run("old kernel", func(t *testing.T) {
			if testenv.Alone(t) {
				testenv.DenySyscalls(t, sysUtimensat64)
				assert.DeepEqual(t, roundTrip(t), clamped)
			}
		})
	}
}
