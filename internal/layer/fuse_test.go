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
