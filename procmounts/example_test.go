package procmounts_test

import (
	"errors"
	"fmt"
	"log"
	"strings"

	"github.com/unionkit/unionkit/procmounts"
)

func ExampleLookup() {
	info, err := procmounts.Lookup("/var/lib/containers/merged")
	switch {
	case errors.Is(err, procmounts.ErrNotMounted):
		fmt.Println("nothing there")
	case err != nil:
		log.Fatal(err)
	default:
		fmt.Println(info.FSType, info.VFSOptions)
	}
}

func ExampleUnder() {
	mounts, err := procmounts.Under("/var/lib/containers")
	if err != nil {
		log.Fatal(err)
	}
	for _, m := range mounts {
		fmt.Println("umount", m.Mountpoint)
	}
}

func ExampleParse() {
	mounts, err := procmounts.Parse(strings.NewReader(`40 21 0:35 / /mnt/my\040disk rw - tmpfs none rw,size=4k`))
	if err != nil {
		log.Fatal(err)
	}
	fmt.Printf("%s on %q\n", mounts[0].FSType, mounts[0].Mountpoint)
	// Output: tmpfs on "/mnt/my disk"
}
