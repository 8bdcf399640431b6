package unionmount_test

import (
	"errors"
	"testing"

	"gotest.tools/v3/assert"

	"github.com/unionkit/unionkit/internal/testenv"
	"github.com/unionkit/unionkit/overlay"
	"github.com/unionkit/unionkit/procmounts"
	"github.com/unionkit/unionkit/unionmount"
)

// The kernel refuses a single lower, so mounting one takes a helper mount, which
// Put would leave behind if it were on the target.
func TestManagerReleasesASingleLower(t *testing.T) {
	testenv.NeedMount(t)
	s, ctx := newStore(t, "overlay"), t.Context()
	stack := overlay.Stack{Lowers: []string{s.lower(0)}, UserXattr: testenv.IsUserNS()}
	before, after := unionmount.NewManager(unionmount.ManagerOptions{}), unionmount.NewManager(unionmount.ManagerOptions{})
	assert.NilError(t, errors.Join(before.Get(ctx, s.target(0), stack), before.Close(ctx)))
	assert.NilError(t, errors.Join(after.Get(ctx, s.target(0), stack), after.Put(ctx, s.target(0)), after.Put(ctx, s.target(0))))
	mounts, err := procmounts.Under(s.targets())
	assert.NilError(t, err)
	assert.Equal(t, len(mounts), 0)
}
