package mountsys

import (
	"context"
	"errors"
	"testing"
	"time"

	"gotest.tools/v3/assert"
)

func TestDo(t *testing.T) {
	busy, fatal := errors.New("busy"), errors.New("fatal")
	isBusy := func(err error) bool { return errors.Is(err, busy) }
	ended, cancel := context.WithCancel(t.Context())
	cancel()
	for name, c := range map[string]struct {
		ctx     context.Context
		timeout time.Duration
		results []error // all of which must be asked for, and no more
		want    []error
	}{
		"until it works":  {t.Context(), time.Hour, []error{busy, busy, nil}, []error{nil}},
		"until it cannot": {t.Context(), time.Hour, []error{busy, fatal}, []error{fatal}},
		"single attempt":  {t.Context(), -1, []error{busy}, []error{busy}},
		"ended context":   {ended, time.Hour, []error{busy}, []error{busy, context.Canceled}},
	} {
		t.Run(name, func(t *testing.T) {
			attempts := 0
			err := Retry(c.ctx, c.timeout, isBusy, func() error {
				attempts++
				return c.results[attempts-1]
			})
			assert.Equal(t, attempts, len(c.results))
			for _, want := range c.want {
				assert.ErrorIs(t, err, want)
			}
		})
	}
	assert.ErrorIs(t, Retry(t.Context(), time.Millisecond, isBusy, func() error { return busy }), busy)
}
