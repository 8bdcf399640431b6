package mountsys

import (
	"testing"

	"gotest.tools/v3/assert"
)

const prefix = "system_u:object_r:container_file_t:"

func TestCanonical(t *testing.T) {
	for levels, want := range map[string]string{
		"s0":                     "s0",
		"s0:c345,c12":            "s0:c12,c345",
		"s0:c10,c9":              "s0:c9,c10",
		"s0:c1.c2":               "s0:c1,c2",
		"s0:c3,c1,c2,c7":         "s0:c1.c3,c7",
		"s0:c5,c5":               "s0:c5",
		"s0:c4.c9,c0.c1023":      "s0:c0.c1023",
		"s0-s0":                  "s0",
		"s0:c2,c1-s0:c1.c2":      "s0:c1,c2",
		"s0:c2,c1-s1:c9,c1.c8":   "s0:c1,c2-s1:c1.c9",
		"s0:c2147483647,c0":      "s0:c0,c2147483647",
		"s0:secret,c1":           "s0:secret,c1",
		"s0:c3.c1":               "s0:c3.c1",
		"s0:c02,c1":              "s0:c02,c1",
		"s0:":                    "s0:",
		"s0:c99999999999999,c-1": "s0:c99999999999999,c-1",
	} {
		assert.Equal(t, CanonicalLabel(prefix+levels), prefix+want)
		assert.Assert(t, SameLabel(prefix+levels, prefix+want))
	}
	for _, other := range []string{"", "system_u:object_r:container_file_t", prefix + "s0:c1", prefix + "s0:c1.c3", prefix + "s1:c1,c3"} {
		assert.Assert(t, !SameLabel(prefix+"s0:c1,c3", other), other)
	}
}

func TestMountLabel(t *testing.T) {
	for options, want := range map[string]string{
		"rw,seclabel":                          "",
		"rw,fscontext=u:r:t,rootcontext=u:r:t": "",
		`rw,lowerdir=/a\054context=u:r:t`:      "",
		"context=u:r:t:s0":                     "u:r:t:s0",
		"rw,context=u:r:t:s0,si=1":             "u:r:t:s0",
		`rw,context="u:r:t:s0:c1,c2",si=1`:     "u:r:t:s0:c1,c2",
	} {
		assert.Equal(t, MountLabel(options), want)
	}
}
