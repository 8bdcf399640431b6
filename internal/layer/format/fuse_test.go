package format

import (
	"testing"

	"gotest.tools/v3/assert"

	"github.com/unionkit/unionkit/internal/layer"
)

// No one version of fuse-overlayfs writes all of these.
func TestFUSEOpaqueXattrs(t *testing.T) {
	own := layer.Xattr{Name: "user.k", Value: "v"}
	for _, f := range []Format{Overlay, OverlayUser, AUFS} {
		for _, name := range []string{"trusted.overlay.opaque", "user.overlay.opaque", "user.fuseoverlayfs.opaque"} {
			info := Info{Entry: layer.Entry{Type: layer.TypeDir}}
			f.DecodeXattrs(&info, []layer.Xattr{{Name: name, Value: "y"}, own})
			assert.Equal(t, info.Private.Opaque, f.IsOverlay() && name == f.Xattr(OpaqueXattr), "%d %s", f, name)
			info = AsFUSE(info)
			assert.Assert(t, info.Private.Opaque, "%d %s", f, name)
			assert.DeepEqual(t, info.Xattrs, []layer.Xattr{own})
		}
	}
}

func TestClassifyFUSE(t *testing.T) {
	for _, test := range []struct {
		name      string
		entryType byte
		kind      layer.Kind
		subject   string
	}{
		{"f", layer.TypeFile, layer.Ordinary, "f"},
		{"f", layer.TypeChar, layer.Whiteout, "f"},
		{".wh.f", layer.TypeFile, layer.Whiteout, "f"},
		{".wh..wh..opq", layer.TypeFile, layer.Opaque, ""},
		{".wh..opq", layer.TypeChar, layer.Bookkeeping, ".wh..opq"},
	} {
		kind, subject, err := ClassifyFUSE(test.name, &Info{Entry: layer.Entry{Type: test.entryType}})
		assert.NilError(t, err)
		assert.Equal(t, kind, test.kind, test.name)
		assert.Equal(t, subject, test.subject, test.name)
	}
}
