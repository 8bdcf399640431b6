package mountsys

// This file undoes the escapes that the kernel writes into /proc and /sys.

import (
	"strconv"
	"strings"
)

// UnescapeOctal replaces each backslash and three octal digits by that byte. Any
// other backslash stands for itself.
func UnescapeOctal(s string) string {
	if !strings.Contains(s, `\`) {
		return s
	}
	out := make([]byte, 0, len(s))
	for i := 0; i < len(s); i++ {
		c := s[i]
		if c == '\\' && i+3 < len(s) {
			n, err := strconv.ParseUint(s[i+1:i+4], 8, 8)
			if err == nil {
				c = byte(n)
				i += 3
			}
		}
		out = append(out, c)
	}
	return string(out)
}
