package unionmount

import (
	"testing"

	"gotest.tools/v3/assert"
)

func TestWavesKeepOnlyRelatedPathsInOrder(t *testing.T) {
	paths := []string{"/d/a/x", "/d/a", "/d/ab", "/d/a", "/d/a/hidden", "/d/b", "/d"}
	assert.DeepEqual(t, waves(paths), [][]int{{0, 2, 5}, {1}, {3}, {4}, {6}})
}
