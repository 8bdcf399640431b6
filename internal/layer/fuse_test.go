package layer

import (
	"testing"

	"gotest.tools/v3/assert"
)

// No one version of fuse-overlayfs writes all of these.
func TestFUSEOpaqueXattrs(t *testing.T) {
	own := Xattr{Name: "user.k", Value: "v"}
	for _, f := range []Format{Overlay, OverlayUser, AUFS} {
		for _, name := range []string{"trusted.overlay.opaque", "user.overlay.opaque", "user.fuseoverlayfs.opaque"} {
			info := Info{Entry: Entry{Type: TypeDir}}
			f.DecodeXattrs(&info, []Xattr{{Name: name, Value: "y"}, own})
			assert.Equal(t, info.Private.Opaque, f.IsOverlay() && name == f.Xattr(OpaqueXattr), "%d %s", f, name)
			info = AsFUSE(info)
			assert.Assert(t, info.Private.Opaque, "%d %s", f, name)
			assert.DeepEqual(t, info.Xattrs, []Xattr{own})
		}
	}
}

func TestClassifyFUSE(t *testing.T) {
	for _, test := range []struct {
		name      string
		entryType byte
		kind      Kind
		subject   string
	}{
		{"f", TypeFile, Ordinary, "f"},
		{"f", TypeChar, Whiteout, "f"},
		{".wh.f", TypeFile, Whiteout, "f"},
		{".wh..wh..opq", TypeFile, Opaque, ""},
		{".wh..opq", TypeChar, Bookkeeping, ".wh..opq"},
	} {
		kind, subject, err := ClassifyFUSE(test.name, &Info{Entry: Entry{Type: test.entryType}})
		assert.NilError(t, err)
		assert.Equal(t, kind, test.kind, test.name)
		assert.Equal(t, subject, test.subject, test.name)
	}
}
