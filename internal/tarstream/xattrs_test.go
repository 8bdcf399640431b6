package tarstream

import (
	"encoding/hex"
	"slices"
	"strings"
	"testing"

	"gotest.tools/v3/assert"

	"github.com/unionkit/unionkit/internal/layer"
)

func decodeText(records string, gnuKeys bool) ([]layer.Xattr, error) {
	h := &Header{GNUKeys: gnuKeys, User: "app", UID: 7}
	for record := range strings.SplitSeq(records, ";") {
		key, value, _ := strings.Cut(record, "=")
		h.Records = append(h.Records, PAXRecord{Key: key, Value: value})
	}
	return h.Xattrs()
}

func TestXattrRecords(t *testing.T) {
	stored, err := hex.DecodeString("02000000" + "01000700ffffffff" + "0200050007000000" + "04000400ffffffff" + "10000500ffffffff" + "20000000ffffffff")
	assert.NilError(t, err)
	access := []layer.Xattr{{Name: layer.AccessACL, Value: string(stored)}}
	for _, test := range []struct {
		records string
		gnuKeys bool
		want    []layer.Xattr
	}{
		{"SCHILY.xattr.user.a=1;SCHILY.xattr.user.a=;comment=x", false, []layer.Xattr{{Name: "user.a"}}},
		{"SCHILY.xattr.user.%3D%2525=1", false, []layer.Xattr{{Name: "user.%3D%2525", Value: "1"}}},
		{"SCHILY.xattr.user.%3D%2525=1", true, []layer.Xattr{{Name: "user.=%25", Value: "1"}}},
		{"SCHILY.xattr.user.a%20b=1;LIBARCHIVE.xattr.user.a%20b=MQ", false, []layer.Xattr{{Name: "user.a b", Value: "1"}}},
		{"RHT.security.selinux=label", true, []layer.Xattr{{Name: "RHT.security.selinux", Value: "label"}}},
		{"LIBARCHIVE.xattr.user.a+b=MQ==", false, []layer.Xattr{{Name: "user.a+b", Value: "1"}}},
		{"SCHILY.acl.access=user::rwx\nuser:7:r-x\t#effective:r-x\ngroup::r--\nmask::r-x\nother::---\n", false, access},
		{"SCHILY.acl.access=user::rwx,group::r--,other::---,user:bob:r-x:7,mask::r-x;SCHILY.acl.default=", false, access},
		{"SCHILY.acl.access=u::rwx,u:app:rx,g::r,m:rx,o:-", false, access},
		{"SCHILY.acl.access=user:bob:r--;SCHILY.xattr." + layer.AccessACL + "=" + string(stored), false, access},
	} {
		got, err := decodeText(test.records, test.gnuKeys)
		assert.NilError(t, err, test.records)
		assert.DeepEqual(t, got, test.want)
	}
}

func FuzzXattrRecords(f *testing.F) {
	f.Add("SCHILY.xattr.user.a%3D=1;LIBARCHIVE.xattr.user.b%20=MQ", true)
	f.Add("SCHILY.acl.default=default:user::rwx\nuser:7:r-x #x\ngroup:g:r:9,mask:rx,other::-;SCHILY.acl.ace=x", false)
	f.Add("SCHILY.xattr."+layer.AccessACL+"=\x02\x00\x00\x00\x02\x00\x05\x00\x07\x00\x00\x00", false)
	f.Fuzz(func(t *testing.T, records string, gnuKeys bool) {
		xattrs, err := decodeText(records, gnuKeys)
		if err != nil {
			assert.ErrorIs(t, err, layer.ErrDamaged)
			return
		}
		if strings.HasPrefix(records, XattrPrefix) || strings.HasPrefix(records, libarchivePrefix) {
			assert.Assert(t, len(xattrs) > 0, "a record was overlooked")
		}
		// What is read must survive being written and read again.
		xattrs = slices.DeleteFunc(xattrs, func(x layer.Xattr) bool { return x.Err != nil })
		for _, x := range xattrs {
			again, err := (&Header{Records: []PAXRecord{XattrRecord(x)}}).Xattrs()
			assert.NilError(t, err)
			assert.Assert(t, slices.Equal(again, []layer.Xattr{x}))
			same := func(id uint32) (uint32, error) { return id, nil }
			if mapped, err := layer.MapACLIDs(x.Value, same, same); err == nil {
				assert.Equal(t, len(mapped), len(x.Value))
			}
		}
	})
}
