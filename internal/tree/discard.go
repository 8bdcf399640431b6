package tree

import "github.com/unionkit/unionkit/internal/layer"

// Discard is a Store that does nothing, for a caller who only asks the Tree.
type Discard struct{}

//revive:disable:exported Store documents these.

func (Discard) SetDirAttrs(*Node, layer.Attrs) error     { return nil }
func (Discard) MakeDir(*Node) error                      { return nil }
func (Discard) Create(*Node, *layer.Entry) (bool, error) { return false, nil }
func (Discard) Link(*Node, *Node) error                  { return nil }
func (Discard) CopyUp(*Node, Lower) error                { return nil }
func (Discard) Remove(*Node) error                       { return nil }
func (Discard) MakeRoom(*Node) error                     { return nil }
func (Discard) EnterDir(Dir) error                       { return nil }
func (Discard) LeaveDir(Dir) error                       { return nil }
func (Discard) Hide(*Node, bool) error                   { return nil }
