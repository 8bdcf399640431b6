package main

import (
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"text/tabwriter"
)

// showTree lists the top of the merged view, or all of it with its contents.
func showTree(w io.Writer, root string, whole bool) error {
	table := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table)
	err := filepath.WalkDir(root, func(path string, entry fs.DirEntry, err error) error {
		if err != nil || path == root {
			return err
		}
		info, err := entry.Info()
		if err != nil {
			return err
		}
		detail := ""
		switch {
		case info.Mode()&fs.ModeSymlink != 0:
			detail, err = os.Readlink(path)
			detail = "-> " + printable(detail)
		case info.Mode().IsRegular() && whole:
			var text []byte
			text, err = os.ReadFile(path)
			detail = strconv.Quote(string(text))
		}
		fmt.Fprintf(table, "  %v\t%s\t%s\n", info.Mode(), printable(strings.TrimPrefix(path, root)), detail)
		if err == nil && entry.IsDir() && !whole {
			return fs.SkipDir
		}
		return err
	})
	if err != nil {
		return err
	}
	fmt.Fprintln(table)
	return table.Flush()
}

// printable keeps an image's names from sending escapes to the terminal.
func printable(name string) string {
	quoted := strconv.Quote(name)
	return quoted[1 : len(quoted)-1]
}
