package aufs_test

import (
	"context"
	"fmt"
	"log"

	"github.com/unionkit/unionkit/aufs"
	"github.com/unionkit/unionkit/unionmount"
)

func ExampleStack_Mount() {
	ctx := context.Background()
	stack := aufs.Stack{Lowers: []string{"/store/app", "/store/base"}, Upper: "/store/c1"}
	if err := stack.Mount(ctx, "/mnt/c1"); err != nil {
		log.Fatal(err)
	}
	// The container runs.
	if err := unionmount.Unmount(ctx, "/mnt/c1", unionmount.UnmountOptions{}); err != nil {
		log.Fatal(err)
	}
}

func ExampleStack_Plan() {
	stack := aufs.Stack{Lowers: []string{"/app", "/libs", "/base"}, Upper: "/c1", PageSize: 40}
	calls, err := stack.Plan("/mnt/c1")
	if err != nil {
		log.Fatal(err)
	}
	for _, call := range calls {
		fmt.Printf("%#x %s\n", call.Flags, call.Data)
	}
	// Output:
	// 0x0 br:/c1=rw:/app=ro+wh:/libs=ro+wh,acl
	// 0x20 append:/base=ro+wh
}

func ExampleFlush() {
	// Before reading the upper directory of a running container:
	if err := aufs.Flush(context.Background(), "/mnt/c1", aufs.FlushOptions{}); err != nil {
		log.Fatal(err)
	}
}
