package unionmount_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"os"

	"github.com/unionkit/unionkit/overlay"
	"github.com/unionkit/unionkit/unionmount"
)

func ExampleData() {
	data, err := unionmount.NewData(unionmount.DataOptions{PageSize: 32})
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(data.Add("dirs=/layers/3"))
	fmt.Println(data.Extend(":", "/layers/2"))
	fmt.Println(data.Extend(":", "/layers/1"))
	fmt.Println(data)
	// Output:
	// <nil>
	// <nil>
	// 34 bytes where 31 are allowed: mount data does not fit
	// dirs=/layers/3:/layers/2
}

func ExampleUnmount() {
	err := unionmount.Unmount(context.Background(), "/store/targets/c1", unionmount.UnmountOptions{Recursive: true})
	var failure *unionmount.Error
	if errors.As(err, &failure) {
		log.Fatalf("%s is still mounted: %v", failure.Path, failure.Err)
	}
}

func ExampleManager() {
	ctx := context.Background()
	if err := unionmount.IsolateDir("/store/targets", unionmount.Private); err != nil {
		log.Fatal(err)
	}
	m := unionmount.NewManager(unionmount.ManagerOptions{
		MaxDeferred: 64,
		Observer:    func(e unionmount.Event) { log.Println(e.Kind, e.Target, e.Duration) },
	})

	const target = "/store/targets/c1"
	stack := overlay.Stack{Lowers: []string{"/store/app", "/store/base"}, Upper: "/store/c1/upper", Work: "/store/c1/work"}
	if err := m.Get(ctx, target, stack); err != nil {
		log.Fatal(err)
	}
	// The container runs.
	if err := m.Put(ctx, target); err != nil {
		log.Fatal(err)
	}

	if err := m.Wait(ctx, target); err != nil {
		log.Fatal(err)
	}
	if err := errors.Join(os.RemoveAll("/store/c1"), m.Close(ctx)); err != nil {
		log.Fatal(err)
	}
}
