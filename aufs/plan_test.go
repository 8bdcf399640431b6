package aufs

import (
	"errors"
	"fmt"
	"io/fs"
	"strings"
	"testing"

	"gotest.tools/v3/assert"
	"gotest.tools/v3/golden"

	"github.com/unionkit/unionkit/unionmount"
)

const label = "system_u:object_r:container_file_t:s0:c1,c2"

func names(format string, count int) []string {
	list := make([]string, count)
	for i := range list {
		list[i] = fmt.Sprintf(format, i)
	}
	return list
}

func TestGoldenPlans(t *testing.T) {
	const docker = "/var/lib/docker/aufs/diff/%064x"
	for name, c := range map[string]struct {
		stack Stack
		calls int
	}{
		"one-lower":   {Stack{Lowers: []string{"/l"}}, 1},
		"only-upper":  {Stack{Upper: "/u", ACL: Off}, 1},
		"repeats":     {Stack{Lowers: []string{"/a", "/b", "/a/", "//b/.", "/b/../a", `/s p\"e`}, Upper: "/u", ReadOnly: true}, 1},
		"short-names": {Stack{Lowers: names("/%d", 170), Upper: "/u", DirectIO: true}, 3},
		"docker-100":  {Stack{Lowers: names(docker, 100), Upper: fmt.Sprintf(docker, 0xfff), Xino: "/dev/shm/x", DirectIO: true, DirPerm1: On}, 3},
		"small-page": {Stack{
			Lowers: names("/layers/%d", 12), Upper: "/u", Label: label, Xino: "/run/x",
			NoSuid: true, NoDev: true, NoExec: true, PageSize: 128,
		}, 3},
	} {
		t.Run(name, func(t *testing.T) {
			calls, err := c.stack.Plan("/target")
			assert.NilError(t, err)
			assert.Equal(t, len(calls), c.calls)
			var text strings.Builder
			for _, call := range calls {
				fmt.Fprintf(&text, "%s %s %s %#x %s\n", call.Source, call.Target, call.FSType, call.Flags, call.Data)
			}
			golden.Assert(t, text.String(), name+".golden")
		})
	}
}

func TestPlanRefusals(t *testing.T) {
	long := "/" + strings.Repeat("x", 4085)
	for _, c := range []struct {
		stack Stack
		want  error
		path  string
	}{
		{Stack{}, fs.ErrInvalid, ""},
		{Stack{Lowers: []string{"/a", ""}}, fs.ErrInvalid, ""},
		{Stack{Lowers: []string{"/a,dio"}}, fs.ErrInvalid, "/a,dio"},
		{Stack{Lowers: []string{"/a:/b"}}, fs.ErrInvalid, "/a:/b"},
		{Stack{Lowers: []string{"/a\x00"}}, fs.ErrInvalid, "/a\x00"},
		{Stack{Upper: "/a=ro"}, fs.ErrInvalid, "/a=ro"},
		{Stack{Upper: "/u", Lowers: []string{"/u/"}}, fs.ErrInvalid, "/u/"},
		{Stack{Upper: "/u", Xino: "/x,noplink"}, fs.ErrInvalid, "/x,noplink"},
		{Stack{Upper: "/u", Label: `l",noplink,"`}, fs.ErrInvalid, ""},
		{Stack{Upper: "/u", DirPerm1: Off + 1}, fs.ErrInvalid, ""},
		{Stack{Upper: "/u", PageSize: -1}, fs.ErrInvalid, ""},
		{Stack{Upper: long}, unionmount.ErrDataTooLong, long},
		{Stack{Upper: "/u", Lowers: []string{"/a", long}}, unionmount.ErrDataTooLong, long},
		{Stack{Upper: "/u", Xino: long + long}, unionmount.ErrDataTooLong, ""},
		{Stack{Upper: "/u", Lowers: names("/%d", mostMaxBranches)}, unionmount.ErrTooManyLayers, ""},
	} {
		calls, err := c.stack.Plan("/target")
		assert.ErrorIs(t, err, c.want, "%.80v", c.stack)
		assert.Assert(t, calls == nil)
		if c.path != "" {
			assert.Equal(t, pathAtFault(t, err), c.path)
		}
	}
}

func pathAtFault(t *testing.T, err error) string {
	t.Helper()
	var failure *unionmount.Error
	assert.Assert(t, errors.As(err, &failure), "%v", err)
	return failure.Path
}

func TestKey(t *testing.T) {
	lowers := []string{"/a", "/b"}
	same := Stack{Lowers: []string{"/a/", "/b", "//a"}, Upper: "/u/.", Xino: "/x", PageSize: 512}
	assert.Equal(t, same.Key(), Stack{Lowers: lowers, Upper: "/u"}.Key())

	seen := make(map[string]Stack)
	for _, s := range []Stack{
		{Lowers: lowers},
		{Lowers: []string{"/b", "/a"}},
		{Lowers: []string{"/a/b"}},
		{Lowers: []string{"/b"}, Upper: "/a"},
		{Lowers: lowers, Upper: "/a"},
		{Lowers: lowers, NoSuid: true},
		{Lowers: lowers, NoDev: true},
		{Lowers: lowers, NoExec: true},
		{Lowers: lowers, DirectIO: true},
		{Lowers: lowers, Label: label},
		{Lowers: lowers, ACL: Off},
		{Lowers: lowers, DirPerm1: Off},
	} {
		other, taken := seen[s.Key()]
		assert.Assert(t, !taken, "%+v and %+v", s, other)
		seen[s.Key()] = s
	}
}
