package node

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"context"
	"debug/elf"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"runtime"
	"slices"
	"strings"

	"github.com/containerd/containerd/v2/core/images"
	"github.com/opencontainers/go-digest"
	"github.com/opencontainers/image-spec/specs-go"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
)

var schemaVersion = specs.Versioned{SchemaVersion: 2}

// An Image is a list of layers, lowest first, each a tar that may be gzipped.
type Image [][]byte

// Import gives img to the node under name, and unpacks it.
func (n *Node) Import(ctx context.Context, name string, img Image) error {
	archive := n.path("tmp", "image.tar")
	defer os.Remove(archive)
	if err := img.Save(archive, name); err != nil {
		return err
	}
	_, err := Output(n.Ctr(ctx, "images", "import", archive))
	return err
}

// RemoveImages removes images and all leases, and waits for the garbage collector.
func (n *Node) RemoveImages(ctx context.Context, names ...string) error {
	leases, err := Output(n.Ctr(ctx, "leases", "ls", "--quiet"))
	if err != nil {
		return err
	}
	for lease := range strings.FieldsSeq(string(leases)) {
		if _, err := Output(n.Ctr(ctx, "leases", "rm", "--", lease)); err != nil {
			return err
		}
	}
	_, err = Output(n.Ctr(ctx, append([]string{"images", "rm", "--sync"}, names...)...))
	return err
}

// Blobs returns img's manifest, and that with all that it refers to by digest.
func (img Image) Blobs() (ocispec.Descriptor, map[digest.Digest][]byte, error) {
	blobs := map[digest.Digest][]byte{}
	add := func(mediaType string, data []byte) ocispec.Descriptor {
		desc := ocispec.Descriptor{MediaType: mediaType, Digest: digest.FromBytes(data), Size: int64(len(data))}
		blobs[desc.Digest] = data
		return desc
	}
	manifest := ocispec.Manifest{Versioned: schemaVersion, MediaType: ocispec.MediaTypeImageManifest}
	config := ocispec.Image{
		Platform: ocispec.Platform{OS: "linux", Architecture: runtime.GOARCH},
		Config:   ocispec.ImageConfig{Env: []string{"PATH=/bin"}, Cmd: []string{"sleep", "3600"}},
		RootFS:   ocispec.RootFS{Type: "layers"},
	}
	for _, layer := range img {
		mediaType, diffID, err := describe(layer)
		if err != nil {
			return ocispec.Descriptor{}, nil, err
		}
		manifest.Layers = append(manifest.Layers, add(mediaType, layer))
		config.RootFS.DiffIDs = append(config.RootFS.DiffIDs, diffID)
	}
	text, err := json.Marshal(config)
	if err != nil {
		return ocispec.Descriptor{}, nil, err
	}
	manifest.Config = add(ocispec.MediaTypeImageConfig, text)
	text, err = json.Marshal(manifest)
	return add(manifest.MediaType, text), blobs, err
}

// Save writes img to a file as an OCI archive.
func (img Image) Save(file, name string) error {
	manifest, blobs, err := img.Blobs()
	if err != nil {
		return err
	}
	manifest.Annotations = map[string]string{images.AnnotationImageName: name}
	index, err := json.Marshal(ocispec.Index{Versioned: schemaVersion, Manifests: []ocispec.Descriptor{manifest}})
	if err != nil {
		return err
	}
	files := []File{
		{tar.Header{Name: ocispec.ImageLayoutFile, Mode: 0o644}, []byte(`{"imageLayoutVersion":"1.0.0"}`)},
		{tar.Header{Name: ocispec.ImageIndexFile, Mode: 0o644}, index},
	}
	for id, data := range blobs {
		files = append(files, File{tar.Header{Name: "blobs/sha256/" + id.Encoded(), Mode: 0o644}, data})
	}
	archive, err := Tar(files...)
	if err != nil {
		return err
	}
	return os.WriteFile(file, archive, 0o600)
}

func describe(layer []byte) (mediaType string, diffID digest.Digest, err error) {
	plain, err := gzip.NewReader(bytes.NewReader(layer))
	if errors.Is(err, gzip.ErrHeader) || errors.Is(err, io.EOF) {
		return ocispec.MediaTypeImageLayer, digest.FromBytes(layer), nil
	}
	if err == nil {
		diffID, err = digest.FromReader(plain)
	}
	return ocispec.MediaTypeImageLayerGzip, diffID, err
}

// A File is one entry of a tar.
type File struct {
	tar.Header
	Data []byte
}

// Tar returns an archive of files.
func Tar(files ...File) ([]byte, error) {
	var archive bytes.Buffer
	w := tar.NewWriter(&archive)
	for _, file := range files {
		file.Size = int64(len(file.Data))
		if err := w.WriteHeader(&file.Header); err != nil {
			return nil, err
		}
		if _, err := w.Write(file.Data); err != nil {
			return nil, err
		}
	}
	err := w.Close()
	return archive.Bytes(), err
}

// Busybox returns a base layer with this machine's busybox, and a user "app" who
// owns /home/app.
func Busybox() ([]byte, error) {
	program, err := exec.LookPath("busybox")
	if err != nil {
		return nil, err
	}
	binary, err := os.ReadFile(program)
	if err != nil {
		return nil, err
	}
	parsed, err := elf.NewFile(bytes.NewReader(binary))
	if err != nil {
		return nil, fmt.Errorf("%s: %w", program, err)
	}
	if slices.ContainsFunc(parsed.Progs, func(p *elf.Prog) bool { return p.Type == elf.PT_INTERP }) {
		return nil, fmt.Errorf("%s needs shared libraries; install busybox-static", program)
	}
	var files []File
	for _, dir := range []string{"bin/", "dev/", "etc/", "home/", "proc/", "run/", "sys/"} {
		files = append(files, File{Header: tar.Header{Name: dir, Mode: 0o755}})
	}
	files = append(files,
		File{Header: tar.Header{Name: "home/app/", Mode: 0o755, Uid: 1000, Gid: 1000}},
		File{tar.Header{Name: "etc/passwd", Mode: 0o644}, []byte("root:x:0:0::/:/bin/sh\napp:x:1000:1000::/home/app:/bin/sh\n")},
		File{tar.Header{Name: "etc/group", Mode: 0o644}, []byte("root:x:0:\napp:x:1000:\n")},
		File{tar.Header{Name: "bin/busybox", Mode: 0o755}, binary})
	for _, applet := range []string{"cat", "cp", "grep", "id", "ln", "ls", "mkdir", "rm", "sh", "sleep", "stat", "wc"} {
		files = append(files, File{Header: tar.Header{Name: "bin/" + applet, Typeflag: tar.TypeSymlink, Linkname: "busybox"}})
	}
	return Tar(files...)
}
