package mountsys

import (
	"testing"

	"gotest.tools/v3/assert"
)

func TestJoin(t *testing.T) {
	for _, c := range []struct{ base, path, want string }{
		{"", "", ""},
		{"", ".", "."},
		{"", "./", "."},
		{"", "././a/", "a"},
		{"", "///././/.", "/"},
		{"", "a//b/././c/.", "a/b/c"},
		{"", "link/../a./..", "link/../a./.."},
		{"/base", "/a/", "/a"},
		{"/base", "./a", "/base/a"},
		{"/", "a", "/a"},
	} {
		assert.Equal(t, JoinPath(c.base, c.path), c.want, "%+v", c)
	}
}

func TestWithin(t *testing.T) {
	assert.Assert(t, PathWithin("/a", "/a") && PathWithin("/a/b", "/a") && PathWithin("/a", "/"))
	assert.Assert(t, !PathWithin("/ab", "/a") && !PathWithin("/", "/a"))
}
