package overlay

import (
	"context"
	"encoding/json"
	"errors"
	"io/fs"
	"reflect"
	"syscall"
	"testing"

	"gotest.tools/v3/assert"
)

func throughJSON(t testing.TB, f Features) Features {
	t.Helper()
	data, err := json.Marshal(f)
	assert.NilError(t, err)
	var restored Features
	assert.NilError(t, json.Unmarshal(data, &restored))
	return restored
}

// answerFields returns the names of the fields of Features that hold answers.
func answerFields() []string {
	var names []string
	for _, field := range reflect.VisibleFields(reflect.TypeFor[Features]()) {
		if field.Type == reflect.TypeFor[error]() {
			names = append(names, field.Name)
		}
	}
	return names
}

func answerField(f *Features, name string) *error {
	return reflect.ValueOf(f).Elem().FieldByName(name).Addr().Interface().(*error)
}

func TestFeaturesSurviveJSON(t *testing.T) {
	assert.Assert(t, throughJSON(t, Features{}) == Features{})
	causes := []error{errors.ErrUnsupported, syscall.EPERM, syscall.EIO, fs.ErrPermission, ErrDowngraded, context.Canceled}
	for _, name := range answerFields() {
		for _, answer := range []error{
			unsupported("no", publicError("mount", "p", syscall.EPERM)), wrap(syscall.EIO, "read"),
			unsupported("", ErrDowngraded), context.Canceled, errors.New(""),
		} {
			f := Features{FUSEFormat: formatAUFS, Defaults: ModuleDefaults{Metacopy: true, NFSExport: true}}
			*answerField(&f, name) = answer
			restored := throughJSON(t, f)
			assert.Assert(t, restored == throughJSON(t, restored))
			got := *answerField(&restored, name)
			assert.Error(t, got, answer.Error(), name)
			for _, cause := range causes {
				assert.Equal(t, errors.Is(got, cause), errors.Is(answer, cause), "%s: %v and %v", name, answer, cause)
			}
			*answerField(&restored, name) = answer
			assert.Assert(t, restored == f, name)
		}
	}
	restored := throughJSON(t, Features{Defaults: ModuleDefaults{Err: syscall.ENOENT}})
	assert.ErrorIs(t, restored.Defaults.Err, fs.ErrNotExist)
}

func TestAnswersOfAFullDiskAreNotRestored(t *testing.T) {
	for _, errno := range []syscall.Errno{syscall.ENOSPC, syscall.EDQUOT} {
		data, err := json.Marshal(Features{Index: wrap(errno, "mkdir")})
		assert.NilError(t, err)
		assert.ErrorIs(t, json.Unmarshal(data, new(Features)), syscall.ENOSPC)
	}
}

func TestMissingAnswersAreNeverYes(t *testing.T) {
	for _, data := range []string{`{}`, `null`, `{"Mount": null}`} {
		var f Features
		assert.NilError(t, json.Unmarshal([]byte(data), &f))
		for _, name := range answerFields() {
			answer := *answerField(&f, name)
			assert.Check(t, answer != nil && !isNo(answer), "%s in %s", name, data)
		}
	}
}

func TestRecommendFromAnswers(t *testing.T) {
	no, broken := unsupported("", syscall.EPERM), syscall.EIO
	fuse := Stack{FUSEProgram: "fuse-overlayfs"}
	for name, tc := range map[string]struct {
		features Features
		format   string
		settings Stack
		isNo     bool
	}{
		"root":           {features: Features{UserXattr: no}, format: "Overlay"},
		"rootless":       {features: Features{TrustedXattr: no}, format: "OverlayUser", settings: Stack{UserXattr: true}},
		"rootless, 5.4":  {features: Features{Mount: no, Upper: errNotTried, Whiteouts: no, FUSEFormat: "AUFS"}, format: "AUFS", settings: fuse},
		"no xattrs":      {features: Features{TrustedXattr: no, UserXattr: no, FUSE: no}, isNo: true},
		"no d_type":      {features: Features{DType: no, FUSE: no}, isNo: true},
		"failing disk":   {features: Features{TrustedXattr: broken, FUSEFormat: "AUFS"}},
		"FUSE is broken": {features: Features{Mount: no, FUSE: broken}},
		"FUSE not tried": {features: Features{Mount: no}},
		"rootless, 5.10": {
			features: Features{Mount: no, Upper: errNotTried, FUSEFormat: "OverlayUser"},
			format:   "OverlayUser", settings: Stack{FUSEProgram: "fuse-overlayfs", UserXattr: true},
		},
	} {
		format, settings, err := throughJSON(t, tc.features).Recommend()
		assert.Equal(t, format, tc.format, name)
		assert.DeepEqual(t, settings, tc.settings)
		assert.Equal(t, err == nil, tc.format != "", name)
		assert.Equal(t, isNo(err), tc.isNo, name)
	}
}
