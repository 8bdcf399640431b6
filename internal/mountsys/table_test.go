package mountsys

import (
	"testing"

	"gotest.tools/v3/assert"
)

func TestUnescape(t *testing.T) {
	for escaped, want := range map[string]string{
		`plain`:           "plain",
		`a\040b\011\012`:  "a b\t\n",
		`\134040`:         `\040`,
		`\303\251`:        "é",
		`\04`:             `\04`,
		`\400 \089 \+12\`: `\400 \089 \+12\`,
	} {
		assert.Equal(t, UnescapeOctal(escaped), want)
	}
}
