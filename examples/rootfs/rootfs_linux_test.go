package main

import (
	"archive/tar"
	"bufio"
	"bytes"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"syscall"
	"testing"

	"gotest.tools/v3/assert"
	is "gotest.tools/v3/assert/cmp"

	"github.com/unionkit/unionkit/examples/internal/sandbox"
	"github.com/unionkit/unionkit/internal/testenv"
)

func TestMain(m *testing.M) {
	if strings.HasPrefix(os.Args[0], "rootfs ") {
		main()
	}
	testenv.Main(m)
}

type outcome struct {
	Stdout string
	Status int
	stderr string
}

// command returns the program, which must leave nothing in its $TMPDIR.
func command(t *testing.T, args ...string) *exec.Cmd {
	tmp := testenv.TempDir(t)
	t.Cleanup(func() {
		left, err := os.ReadDir(tmp)
		assert.Check(t, err)
		assert.Check(t, is.Len(left, 0))
	})
	cmd := sandbox.Self("rootfs (test)", args...)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = nil, nil, nil
	cmd.Env = append(os.Environ(), "TMPDIR="+tmp, "GORACE=atexit_sleep_ms=0") // or each exit takes a second
	return cmd
}

func finish(t *testing.T, cmd *exec.Cmd) outcome {
	t.Helper()
	var stdout, stderr bytes.Buffer
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	err := cmd.Run()
	assert.Assert(t, cmd.ProcessState != nil, err)
	if strings.Contains(stderr.String(), sandbox.ErrNoNamespace.Error()) {
		testenv.Skip(t, "userns", stderr.String())
	}
	return outcome{stdout.String(), cmd.ProcessState.ExitCode(), stderr.String()}
}

func rootfs(t *testing.T, args ...string) outcome {
	t.Helper()
	return finish(t, command(t, args...))
}

func (o outcome) expect(t *testing.T, stdout string, status int) {
	t.Helper()
	assert.Equal(t, o.Status, status, o.stderr)
	assert.Equal(t, o.Stdout, stdout)
}

func asRootAndAsUser(t *testing.T, test func(t *testing.T)) {
	t.Run("root", func(t *testing.T) {
		testenv.NeedMount(t)
		test(t)
	})
	t.Run("user", func(t *testing.T) {
		if testenv.Unprivileged(t) {
			test(t)
		}
	})
}

func expectDemo(t *testing.T, got outcome) {
	t.Helper()
	assert.Equal(t, got.Status, 0, got.stderr)
	for _, want := range []string{"118 of 120 layers need no xattrs", "/app/release-117", "/cache/fresh", "unmount"} {
		assert.Check(t, is.Contains(got.Stdout, want))
	}
	for _, deleted := range []string{"secret", "stale", "release-116", ".wh."} {
		assert.Check(t, !strings.Contains(got.Stdout, deleted), deleted)
	}
}

func TestDemo(t *testing.T) {
	asRootAndAsUser(t, func(t *testing.T) { expectDemo(t, rootfs(t)) })
}

func TestDemoInsideAContainer(t *testing.T) {
	testenv.NeedRoot(t)
	t.Chdir(testenv.TempDir(t))
	shell(t, "mkdir l u w tmp && mount -t overlay -o lowerdir=l,upperdir=u,workdir=w overlay tmp")
	cmd := command(t)
	cmd.Env = append(cmd.Env, "TMPDIR=tmp")
	expectDemo(t, finish(t, cmd))
}

func shell(t *testing.T, script string) {
	t.Helper()
	out, err := exec.Command("sh", "-ec", script).CombinedOutput()
	assert.NilError(t, err, string(out))
}

// makeBusybox builds the layout "oci" in a new working directory. Its second
// layer deletes /etc/old and adds /etc/new.
func makeBusybox(t *testing.T) {
	t.Helper()
	testenv.NeedProgram(t, "umoci")
	busybox := testenv.NeedProgram(t, "busybox")
	t.Chdir(testenv.TempDir(t))
	shell(t, `
		umoci init --layout oci
		umoci new --image oci:v1
		umoci unpack --rootless --image oci:v1 bundle
		cd bundle/rootfs
		mkdir bin dev etc proc
		cp `+busybox+` bin
		for library in $(ldd bin/busybox | grep -o '/[^ ]*'); do cp --parents $library .; done
		for applet in sh cat ls rm sleep stat; do ln -s busybox bin/$applet; done
		echo old >etc/old
		echo kept >etc/kept
		chmod 751 .
		cd ../..
		umoci repack --refresh-bundle --image oci:v1 bundle
		mv bundle/rootfs/etc/old bundle/rootfs/etc/new
		umoci repack --image oci:v1 bundle
		umoci config --image oci:v1 --config.env GREETING=hello`)
}

func TestEveryFormOfImage(t *testing.T) {
	asRootAndAsUser(t, func(t *testing.T) {
		testenv.NeedProgram(t, "skopeo")
		makeBusybox(t)
		shell(t, `
			export HOME=$PWD XDG_RUNTIME_DIR=$PWD
			copy="skopeo --insecure-policy --tmpdir $PWD copy oci:oci:v1"
			$copy oci-archive:oci.tar
			$copy docker-archive:docker.tar:example/busybox:v1
			$copy oci:zstd:v1 --dest-compress-format zstd
			gzip -1k docker.tar
			cp -r oci nested`)
		nestIndex(t, "nested")
		for _, path := range []string{"oci", "oci.tar", "docker.tar", "docker.tar.gz", "zstd", "nested"} {
			rootfs(t, "-image", path, "--", "sh", "-c", "ls /etc; echo $GREETING; exit 7").expect(t, "kept\nnew\nhello\n", 7)
		}
		rootfs(t, "-image", "docker.tar", "-ref", "busybox:v1", "cat", "/etc/kept").expect(t, "kept\n", 0)
	})
}

func addBlob[T any](t *testing.T, layout string, value T) string {
	t.Helper()
	text, err := json.Marshal(value)
	assert.NilError(t, err)
	digest := fmt.Sprintf("sha256:%x", sha256.Sum256(text))
	assert.NilError(t, os.WriteFile(filepath.Join(layout, descriptor{Digest: digest}.path()), text, 0o644))
	return digest
}

// nestIndex puts a layout's image two indexes deep, after another platform's
// image and an attestation, whose blobs are absent.
func nestIndex(t *testing.T, layout string) {
	t.Helper()
	var index document
	assert.NilError(t, readJSON(&store{folder: layout}, "index.json", "", &index))
	inner := addBlob(t, layout, document{Manifests: []descriptor{
		{Digest: "sha256:absent", Platform: platform{OS: "linux", Architecture: "other"}},
		{Digest: "sha256:absent", Platform: platform{OS: "unknown", Architecture: "unknown"}},
		{Digest: index.Manifests[0].Digest, Platform: platform{OS: "linux", Architecture: runtime.GOARCH}},
	}})
	outer := addBlob(t, layout, document{Manifests: []descriptor{{Digest: inner}}})
	assert.NilError(t, os.WriteFile(layout+"/index.json", []byte(`{"manifests":[{"digest":"`+outer+`"}]}`), 0o644))
}

func TestCommand(t *testing.T) {
	asRootAndAsUser(t, func(t *testing.T) {
		makeBusybox(t)
		sh := func(script string) outcome { return rootfs(t, "-image", "oci", "--", "sh", "-c", script) }
		// The image's root entry has mode 751, and is ignored.
		sh("stat -c %a /; cat /proc/self/comm </dev/null").expect(t, "755\ncat\n", 0)
		sh("kill -TERM $$").expect(t, "", 128+int(syscall.SIGTERM))
		sh("sleep 1000 &").expect(t, "", 0)
		rootfs(t, "-image", "oci", "--", "absent").expect(t, "", sandbox.StatusNotFound)
		rootfs(t, "-image", "oci", "--", "/etc/kept").expect(t, "", sandbox.StatusCannotRun)

		cat := command(t, "-image", "oci", "cat")
		cat.Stdin = strings.NewReader("input")
		finish(t, cat).expect(t, "input", 0)
	})
}

func TestCommit(t *testing.T) {
	asRootAndAsUser(t, func(t *testing.T) {
		makeBusybox(t)
		rootfs(t, "-image", "oci", "-commit", "out.tar", "--", "sh", "-c", "rm /etc/kept; echo 1 >/added; exit 3").expect(t, "", 3)
		layer, err := os.Open("out.tar")
		assert.NilError(t, err)
		defer layer.Close()
		var names []string
		for r := tar.NewReader(layer); ; {
			header, err := r.Next()
			if err == io.EOF {
				break
			}
			assert.NilError(t, err)
			names = append(names, header.Name)
		}
		assert.DeepEqual(t, names, []string{"added", "etc/", "etc/.wh.kept"})
		shell(t, "umoci raw add-layer --image oci:v1 --tag v2 out.tar")
		rootfs(t, "-image", "oci", "-ref", "v2", "--", "sh", "-c", "ls /etc; cat /added").expect(t, "new\n1\n", 0)
	})
}

func TestInterrupt(t *testing.T) {
	testenv.NeedMount(t)
	makeBusybox(t)
	for _, script := range []string{"echo ready; sleep 1000", "trap '' INT TERM; echo ready; sleep 1000"} {
		cmd := command(t, "-image", "oci", "-commit", "out.tar", "--", "sh", "-c", script)
		stdout, err := cmd.StdoutPipe()
		assert.NilError(t, err)
		assert.NilError(t, cmd.Start())
		_, err = bufio.NewReader(stdout).ReadString('\n')
		assert.NilError(t, err)
		assert.NilError(t, cmd.Process.Signal(os.Interrupt))
		_, err = io.Copy(io.Discard, stdout) // until nobody holds it open
		assert.NilError(t, err)
		assert.ErrorContains(t, cmd.Wait(), "exit status 130")
		left, err := filepath.Glob("out.tar*")
		assert.NilError(t, err)
		assert.Check(t, is.Len(left, 0))
	}
}

func TestBadInput(t *testing.T) {
	testenv.NeedMount(t)
	makeBusybox(t)
	shell(t, `
		big=$(ls -S oci/blobs/sha256 | head -1)
		cp -r oci cut && truncate -s 5000 cut/blobs/sha256/$big
		cp -r oci swapped && tar cf swapped/blobs/sha256/$big -T /dev/null
		cp -r oci missing && rm missing/blobs/sha256/$big
		cp -r oci edited && for blob in edited/blobs/sha256/*; do echo >>$blob; done
		echo words >text`)
	for want, args := range map[string][]string{
		"no such file":            {"-image", "absent"},
		"no index.json":           {"-image", "bundle"},
		"sound tar archive":       {"-image", "text"},
		"layer 1 (blobs/sha256/":  {"-image", "cut"},
		"digest":                  {"-image", "swapped"},
		"open missing/blobs":      {"-image", "missing"},
		"do not match the digest": {"-image", "edited"},
		`no image named "v9"`:     {"-image", "oci", "-ref", "v9"},
		"commit to absent/out":    {"-image", "oci", "-commit", "absent/out", "ls"},
	} {
		got := rootfs(t, args...)
		assert.Check(t, is.Equal(got.Status, sandbox.StatusFailure), want)
		assert.Check(t, is.Contains(got.stderr, want))
	}
	rootfs(t, "-commit", "out.tar").expect(t, "", sandbox.StatusUsage)
	rootfs(t, "-image", "oci", "-export", "out.tar", "ls").expect(t, "", sandbox.StatusUsage)
}

// docker save stores a repeated layer once, and links to it.
func TestArchiveLinks(t *testing.T) {
	data, err := demoTar([]demoEntry{
		{name: "a/layer.tar", text: "data"}, {name: "./b/layer.tar", link: "../a/layer.tar"}, {name: "loop", link: "loop"},
		{name: "out", link: "../saved"},
	})
	assert.NilError(t, err)
	dir := t.TempDir()
	assert.NilError(t, os.WriteFile(dir+"/saved", data, 0o644))
	s, err := openStore(t.Context(), dir+"/saved", dir)
	assert.NilError(t, err)
	defer s.close()
	r, err := s.open("b/layer.tar")
	assert.NilError(t, err)
	text, err := io.ReadAll(r)
	assert.NilError(t, err)
	assert.Equal(t, string(text), "data")
	assert.Assert(t, !s.has("loop"))
	assert.Assert(t, !s.has("out"))
}

func TestChoiceOfImage(t *testing.T) {
	layout := t.TempDir()
	assert.NilError(t, os.MkdirAll(layout+"/blobs/sha256", 0o755))
	var index document
	var saved []savedImage
	for _, image := range [][2]string{{"foreign", "other"}, {"other/app", runtime.GOARCH}, {"app", runtime.GOARCH}} {
		name, c := image[0], descriptor{Digest: addBlob(t, layout, config{platform: platform{OS: "linux", Architecture: image[1]}})}
		manifest := addBlob(t, layout, document{Config: c})
		index.Manifests = append(index.Manifests, descriptor{Digest: manifest, Annotations: map[string]string{refAnnotation: name}})
		saved = append(saved, savedImage{Config: c.path(), RepoTags: []string{name}})
	}
	for file, digest := range map[string]string{"index.json": addBlob(t, layout, index), "manifest.json": addBlob(t, layout, saved)} {
		assert.NilError(t, os.Symlink(descriptor{Digest: digest}.path(), filepath.Join(layout, file)))
		for ref, want := range map[string]string{"": "other/app", "app": "app", "other/app": "other/app"} {
			img, err := chooseImage(&store{folder: layout}, ref)
			assert.NilError(t, err)
			assert.Equal(t, img.name, want)
		}
		_, err := chooseImage(&store{folder: layout}, "foreign")
		assert.ErrorContains(t, err, `no image named "foreign" for linux/`)
		assert.NilError(t, os.Remove(filepath.Join(layout, file)))
	}
}
