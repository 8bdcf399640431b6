//go:build !linux

package procmounts

import "errors"

func mounted(string) (bool, error)  { return false, errors.ErrUnsupported }
func lookup(string) (*Info, error)  { return nil, errors.ErrUnsupported }
func under(string) ([]*Info, error) { return nil, errors.ErrUnsupported }
func all() ([]*Info, error)         { return nil, errors.ErrUnsupported }
