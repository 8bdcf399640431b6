package release

import (
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"gotest.tools/v3/assert"
)

var (
	markdownLink = regexp.MustCompile(`\]\(([^):#]*)#?([^):]*)\)`)
	pageInCode   = regexp.MustCompile(`docs/\w+\.md`)
	notInAnchor  = regexp.MustCompile(`[^-\w ]`)
)

func TestLinksLeadSomewhere(t *testing.T) {
	checked := 0
	assert.NilError(t, filepath.WalkDir(root, func(path string, _ fs.DirEntry, err error) error {
		kind := filepath.Ext(path)
		if err != nil || kind != ".md" && kind != ".go" {
			return err
		}
		text, err := os.ReadFile(path)
		for _, page := range pageInCode.FindAll(text, -1) {
			assert.Check(t, exists(root+"/"+string(page), ""), "%s names %s", path, page)
		}
		if kind != ".md" {
			return err
		}
		for _, link := range markdownLink.FindAllStringSubmatch(string(text), -1) {
			target := path
			if link[1] != "" {
				target = filepath.Join(filepath.Dir(path), link[1])
			}
			assert.Check(t, exists(target, link[2]), "%s links to %s", path, link[0])
			checked++
		}
		return err
	}))
	assert.Assert(t, checked > 0)
}

func exists(path, anchor string) bool {
	if anchor == "" {
		_, err := os.Stat(path)
		return err == nil
	}
	text, _ := os.ReadFile(path) // a page that is missing has no headings
	for line := range strings.Lines(string(text)) {
		heading := strings.TrimSpace(notInAnchor.ReplaceAllString(strings.ToLower(line), ""))
		if line[0] == '#' && strings.ReplaceAll(heading, " ", "-") == anchor {
			return true
		}
	}
	return false
}
