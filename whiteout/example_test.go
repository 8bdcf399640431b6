package whiteout_test

import (
	"archive/tar"
	"fmt"

	"github.com/unionkit/unionkit/whiteout"
)

func ExampleClassifyHeader() {
	for _, name := range []string{"etc/.wh.motd", "var/cache/.wh..wh..opq"} {
		meaning := must(whiteout.ClassifyHeader(&tar.Header{Name: name}))
		entry := must(whiteout.Overlay.Spell(meaning))
		fmt.Println(meaning.Kind, entry.Path, entry.Mode.Type(), entry.Xattrs)
	}
	// Output:
	// whiteout etc/motd Dc--------- map[]
	// opaque var/cache d--------- map[trusted.overlay.opaque:y]
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

func check(err error) {
	if err != nil {
		panic(err)
	}
}
