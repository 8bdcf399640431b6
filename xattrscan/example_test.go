package xattrscan_test

import (
	"archive/tar"
	"bytes"
	"context"
	"errors"
	"fmt"
	"log"

	"github.com/unionkit/unionkit/xattrscan"
)

func ExampleScan() {
	var layer bytes.Buffer
	w := tar.NewWriter(&layer)
	if err := errors.Join(w.WriteHeader(&tar.Header{Name: "var/cache/.wh..wh..opq"}), w.Close()); err != nil {
		log.Fatal(err)
	}

	report, err := xattrscan.Scan(context.Background(), &layer, xattrscan.Options{StopEarly: true})
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(report.CanDisableXattrs(), report.OpaquePath)
	// Output: false var/cache
}

func ExampleScanner() {
	var scanner xattrscan.Scanner
	for _, header := range []*tar.Header{{Name: "etc/hostname"}, {Name: "etc/.wh.motd"}} {
		if err := scanner.Add(header); err != nil {
			log.Fatal(err)
		}
	}
	report, err := scanner.Finish()
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(report.CanDisableXattrs(), report.WhiteoutsPath)
	// Output: true etc/motd
}
