package overlay

import (
	"context"
	"encoding/json"
	"errors"
	"io/fs"
	"os/exec"
	"slices"
	"syscall"

	pkgerrors "github.com/pkg/errors"
)

// answers returns the answers of f by their names in JSON.
func (f *Features) answers() map[string]*error {
	return map[string]*error{
		"Mount": &f.Mount, "Upper": &f.Upper, "DType": &f.DType, "Xattrs": &f.Xattrs, "Whiteouts": &f.Whiteouts,
		"TrustedXattr": &f.TrustedXattr, "UserXattr": &f.UserXattr, "LowerdirPlus": &f.LowerdirPlus,
		"EscapedXattrs": &f.EscapedXattrs, "Volatile": &f.Volatile, "Metacopy": &f.Metacopy,
		"RedirectDir": &f.RedirectDir, "Index": &f.Index, "IDMap": &f.IDMap, "DataLowers": &f.DataLowers,
		"FUSE": &f.FUSE, "Defaults": &f.Defaults.Err,
	}
}

// featuresJSON is the stored form of Features. A null answer is yes.
type featuresJSON struct {
	Answers    map[string]*answerJSON
	FUSEFormat string `json:",omitempty"`
	Defaults   ModuleDefaults
}

type answerJSON struct {
	Text    string
	Errno   syscall.Errno `json:",omitempty"`
	Matches []string      `json:",omitempty"` // names from sentinels
}

// sentinels are the errors that a restored answer still matches.
var sentinels = [...]struct {
	name string
	err  error
}{
	{"unsupported", errors.ErrUnsupported},
	{"invalid", fs.ErrInvalid},
	{"permission", fs.ErrPermission},
	{"not-exist", fs.ErrNotExist},
	{"no-program", exec.ErrNotFound},
	{"canceled", context.Canceled},
	{"deadline", context.DeadlineExceeded},
	{"downgraded", ErrDowngraded},
}

// MarshalJSON saves f, so that a short-lived program need not probe on every run.
// The answers hold only for the same user, directory and running kernel.
func (f Features) MarshalJSON() ([]byte, error) {
	saved := featuresJSON{Answers: map[string]*answerJSON{}, FUSEFormat: f.FUSEFormat, Defaults: f.Defaults}
	saved.Defaults.Err = nil // it is among the answers
	for name, answer := range f.answers() {
		saved.Answers[name] = saveAnswer(*answer)
	}
	return json.Marshal(saved)
}

// UnmarshalJSON restores what [Features.MarshalJSON] saved. Each answer keeps its
// text and errno, and whether it matches [errors.ErrUnsupported]. One that the
// data lacks means "could not tell", never yes.
//
// A result that lacks an answer because the disk was full is not restored. The error
// then matches ENOSPC, and the caller probes again.
func (f *Features) UnmarshalJSON(data []byte) error {
	var saved featuresJSON
	if err := json.Unmarshal(data, &saved); err != nil {
		return pkgerrors.WithStack(err)
	}
	*f = Features{FUSEFormat: saved.FUSEFormat, Defaults: saved.Defaults}
	for name, answer := range f.answers() {
		stored, found := saved.Answers[name]
		if !found {
			stored = &answerJSON{Text: "not in the saved result; call Probe again"}
		}
		*answer = stored.restore()
	}
	if f.metFullDisk() {
		return pkgerrors.Wrap(syscall.ENOSPC, "the saved result is from a full disk; call Probe again")
	}
	return nil
}

func saveAnswer(answer error) *answerJSON {
	if answer == nil {
		return nil
	}
	saved := &answerJSON{Text: answer.Error()}
	errors.As(answer, &saved.Errno)
	for _, sentinel := range sentinels {
		if errors.Is(answer, sentinel.err) {
			saved.Matches = append(saved.Matches, sentinel.name)
		}
	}
	return saved
}

func (a *answerJSON) restore() error {
	if a == nil {
		return nil
	}
	answer := restoredAnswer{text: a.Text, errno: a.Errno}
	for i, sentinel := range sentinels {
		answer.matches[i] = slices.Contains(a.Matches, sentinel.name)
	}
	return answer
}

// A restoredAnswer is comparable, so that Features restored from the same data are equal.
type restoredAnswer struct {
	text    string
	errno   syscall.Errno
	matches [len(sentinels)]bool
}

func (a restoredAnswer) Error() string { return a.text }

func (a restoredAnswer) Unwrap() []error {
	var causes []error
	if a.errno != 0 {
		causes = append(causes, a.errno)
	}
	for i, sentinel := range sentinels {
		if a.matches[i] {
			causes = append(causes, sentinel.err)
		}
	}
	return causes
}
