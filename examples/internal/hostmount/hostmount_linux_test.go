package hostmount

import (
	"strings"
	"testing"

	"gotest.tools/v3/assert"

	"github.com/unionkit/unionkit/overlay"
)

// The module's parameters are the whole machine's, so no test can set the real ones.
func TestModuleDefaultsHoldUnlessOverridden(t *testing.T) {
	all := overlay.ModuleDefaults{Metacopy: true, RedirectDir: true, RedirectAlwaysFollow: true}
	for _, c := range []struct {
		defaults overlay.ModuleDefaults
		options  string
		want     overlay.Stack
	}{
		{overlay.ModuleDefaults{}, "nodev,nosuid", overlay.Stack{NoDev: true, NoSuid: true}},
		{overlay.ModuleDefaults{RedirectAlwaysFollow: true}, "", overlay.Stack{RedirectDir: overlay.RedirectFollow}},
		{all, "", overlay.Stack{Metacopy: true}},
		{all, "metacopy=off", overlay.Stack{RedirectDir: overlay.RedirectOn}},
		{all, "redirect_dir=nofollow", overlay.Stack{}},
		{all, "userxattr", overlay.Stack{UserXattr: true}},
	} {
		got, err := Settings(overlay.Stack{}, c.defaults, strings.Fields(c.options))
		assert.NilError(t, err)
		assert.DeepEqual(t, got, c.want)
	}
}
