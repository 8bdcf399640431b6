package main

import (
	"cmp"
	"crypto/sha256"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"syscall"
	"testing"

	"gotest.tools/v3/assert"
	is "gotest.tools/v3/assert/cmp"

	"github.com/unionkit/unionkit/examples/internal/sandbox"
	"github.com/unionkit/unionkit/internal/layertest"
	"github.com/unionkit/unionkit/internal/testenv"
)

// exported returns the names in the tar that -export writes.
func exported(t *testing.T, args ...string) []string {
	t.Helper()
	got := rootfs(t, append(args, "-export", "/dev/stdout")...)
	assert.Equal(t, got.Status, 0, got.stderr)
	return layertest.Names(t, []byte(got.Stdout))
}

func TestArchivesAsToolsWriteThem(t *testing.T) {
	archives, err := filepath.Glob("testdata/*.tar*")
	assert.NilError(t, err)
	assert.Assert(t, len(archives) > 0)
	for _, archive := range archives {
		t.Run(filepath.Base(archive), func(t *testing.T) {
			if runtime.GOARCH != "amd64" {
				assert.Assert(t, is.Contains(rootfs(t, "-image", archive, "-export", "/dev/null").stderr, "for linux/amd64"))
				return
			}
			assert.DeepEqual(t, exported(t, "-image", archive), []string{"app", "etc/", "etc/who"})
		})
	}
}

func TestArchiveCompressions(t *testing.T) {
	testenv.NeedProgram(t, "bsdtar")
	makeBusybox(t)
	shell(t, `cd oci && bsdtar -cjf ../a.bz2 . && bsdtar -cJf ../a.xz . && bsdtar --format zip -cf ../a.archive .`)
	assert.Check(t, is.Contains(exported(t, "-image", "a.bz2"), "etc/new"))
	for archive, want := range map[string]string{"a.xz": "xz", "a.archive": "zip"} {
		got := rootfs(t, "-image", archive, "-export", "out.tar")
		_, reason, _ := strings.Cut(got.stderr, "sound tar archive")
		assert.Check(t, is.Equal(got.Status, sandbox.StatusFailure))
		assert.Check(t, is.Contains(strings.Fields(strings.NewReplacer(":", " ", ";", " ").Replace(reason)), want), reason)
	}
}

// exportedByUser returns the tar that -export writes for an ordinary user.
func exportedByUser(t *testing.T, args ...string) []byte {
	t.Helper()
	// Not through testenv.Unprivileged, whose user is root in a namespace.
	dir := testenv.TempDir(t)
	assert.NilError(t, os.Chmod(dir, 0o777))
	cmd := command(t, append(args, "-export", dir+"/out.tar")...)
	if testenv.IsRoot() {
		cmd.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: 1234, Gid: 1234}}
		cmd.Env = append(cmd.Env, "TMPDIR="+dir)
	}
	finish(t, cmd).expect(t, "", 0)
	assert.DeepEqual(t, layertest.List(t, dir), []string{"out.tar"})
	flat, err := os.ReadFile(dir + "/out.tar")
	assert.NilError(t, err)
	return flat
}

func TestExport(t *testing.T) {
	flat := exportedByUser(t)
	assert.DeepEqual(t, layertest.Names(t, flat),
		[]string{"app/", "app/current", "app/release-117", "cache/", "cache/fresh", "etc/", "etc/config", "etc/motd"})
	for _, header := range layertest.Headers(t, flat) {
		assert.Check(t, header.Uid == 0 && header.Gid == 0, header.Name)
	}
}

func TestExportTakesLongNamesAndUnreadableFiles(t *testing.T) {
	l := newTestLayout(t)
	long := strings.Repeat("n", 255)
	l.writeIndex(l.image("app", platform{},
		l.layer(long, "locked/ mode=0", "locked/gone", "shadow mode=0 data=x"),
		l.layer("locked/.wh.gone", "locked/new", "shadow- hard=shadow")))
	flat := exportedByUser(t, "-image", l.dir)
	assert.DeepEqual(t, layertest.Names(t, flat), []string{"locked/", "locked/new", long, "shadow", "shadow-"})
	headers := layertest.Headers(t, flat)
	assert.Check(t, is.Equal(headers[0].Mode, int64(0)))
	assert.Check(t, is.Equal(headers[3].Mode, int64(0)))
	assert.Check(t, is.Equal(headers[4].Linkname, "shadow"))
}

// A testLayout is an OCI layout whose images are told apart by their environment.
type testLayout struct {
	t   *testing.T
	dir string
}

func newTestLayout(t *testing.T) testLayout {
	l := testLayout{t, testenv.TempDir(t)}
	assert.NilError(t, os.Chmod(l.dir, 0o755))
	assert.NilError(t, os.MkdirAll(l.dir+"/blobs/sha256", 0o755))
	return l
}

func (l testLayout) layer(entries ...string) descriptor {
	tar := layertest.Tar(l.t, entries...)
	blob := descriptor{Digest: fmt.Sprintf("sha256:%x", sha256.Sum256(tar))}
	assert.NilError(l.t, os.WriteFile(filepath.Join(l.dir, blob.path()), tar, 0o644))
	return blob
}

func (l testLayout) image(name string, p platform, layers ...descriptor) descriptor {
	c := config{platform: p}
	c.Config.Env = []string{name}
	for _, layer := range layers {
		c.RootFS.DiffIDs = append(c.RootFS.DiffIDs, layer.Digest)
	}
	manifest := document{Config: descriptor{Digest: addBlob(l.t, l.dir, c)}, Layers: layers}
	return descriptor{Digest: addBlob(l.t, l.dir, manifest), Platform: p, Annotations: map[string]string{refAnnotation: name}}
}

func (l testLayout) writeIndex(manifests ...descriptor) {
	index := descriptor{Digest: addBlob(l.t, l.dir, document{Manifests: manifests})}
	assert.NilError(l.t, os.Rename(filepath.Join(l.dir, index.path()), l.dir+"/index.json"))
}

func (l testLayout) choose(ref string, manifests ...descriptor) (string, error) {
	l.writeIndex(manifests...)
	img, err := chooseImage(&store{folder: l.dir}, ref)
	if err != nil {
		return "", err
	}
	return img.env[0], nil
}

func TestWhatIsNoImageIsPassedOverAndListed(t *testing.T) {
	l := newTestLayout(t)
	blob := addBlob(t, l.dir, "not a manifest")
	others := map[string]descriptor{
		"for windows/":              l.image("windows", platform{OS: "windows"}),
		"blobs/sha256/absent":       {Digest: "sha256:absent"},
		"blobs/sha256/unpulled":     l.image("lazy", platform{}, descriptor{Digest: "sha256:unpulled"}),
		"type application/xml":      {MediaType: "application/xml", Digest: blob},
		"artifact of type text/x":   {Digest: addBlob(t, l.dir, document{ArtifactType: "text/x"})},
		"type application/vnd.helm": {Digest: addBlob(t, l.dir, document{Config: descriptor{MediaType: "application/vnd.helm", Digest: blob}})},
		"type application/vnd.sig":  l.image("signature", platform{}, descriptor{MediaType: "application/vnd.sig", Digest: blob}),
		"tar+gzip+encrypted":        l.image("secret", platform{}, descriptor{MediaType: "tar+gzip+encrypted", Digest: blob}),
		"schema 1":                  {Digest: addBlob(t, l.dir, document{SchemaVersion: 1})},
	}
	for reason, other := range others {
		got, err := l.choose("", other, l.image("app", platform{}))
		assert.Check(t, err)
		assert.Check(t, is.Equal(got, "app"))
		_, err = l.choose("", other)
		assert.Check(t, is.ErrorContains(err, reason))
	}
}

func TestDamagedImageIsNotPassedOver(t *testing.T) {
	l := newTestLayout(t)
	first, second := l.image("first", platform{}), l.image("second", platform{})
	assert.NilError(t, os.WriteFile(filepath.Join(l.dir, first.path()), []byte("{}"), 0o644))
	_, err := l.choose("", first, second)
	assert.ErrorContains(t, err, "do not match the digest")
	got, err := l.choose("second", first, second)
	assert.NilError(t, err)
	assert.Equal(t, got, "second")
}

func TestPlatforms(t *testing.T) {
	l := newTestLayout(t)
	uname := cmp.Or(map[string]string{"amd64": "x86_64", "arm64": "aarch64", "386": "i686"}[runtime.GOARCH], runtime.GOARCH)
	variant := l.image("variant", platform{OS: "linux", Architecture: runtime.GOARCH, Variant: "v9"})
	plain := l.image("plain", platform{OS: "Linux", Architecture: uname})
	nested := descriptor{Digest: addBlob(t, l.dir, document{Manifests: []descriptor{variant, plain}})}
	baseline := l.image("plain", platform{Architecture: runtime.GOARCH, Variant: baselines[runtime.GOARCH]})
	for _, index := range [][]descriptor{{nested}, {variant, plain}, {baseline, l.image("second", platform{})}} {
		got, err := l.choose("", index...)
		assert.NilError(t, err)
		assert.Equal(t, got, "plain")
	}
}

func TestOtherFormatsAreNamed(t *testing.T) {
	for files, want := range map[string]string{"repositories": "Docker before 1.10", "manifest.json version": "skopeo's dir:"} {
		dir := t.TempDir()
		for name := range strings.FieldsSeq(files) {
			assert.NilError(t, os.WriteFile(filepath.Join(dir, name), []byte("{}"), 0o644))
		}
		_, err := chooseImage(&store{folder: dir}, "")
		assert.Check(t, is.ErrorContains(err, want))
	}
}

func TestNames(t *testing.T) {
	l := newTestLayout(t)
	var images []descriptor
	for _, name := range []string{"example.com/app:latest", "docker.io/library/app:latest", "example.com/db:latest", "tool", "web:v2"} {
		images = append(images, l.image(name, platform{}))
	}
	for ref, want := range map[string]string{
		"app":                      "docker.io/library/app:latest",
		"example.com/app":          "example.com/app:latest",
		"db":                       "example.com/db:latest",
		"tool:latest":              "tool",
		"docker.io/library/web:v2": "web:v2",
		"v2":                       "web:v2",
	} {
		got, err := l.choose(ref, images...)
		assert.Check(t, err)
		assert.Check(t, is.Equal(got, want))
	}
	_, err := l.choose("web", images...)
	assert.ErrorContains(t, err, "\n  tool\n  web:v2")
}
