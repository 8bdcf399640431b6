package view

// Overlay marks a copy-up with an origin, but keeps the mark through a rename and also
// sets it on a copy from an earlier layer. So a marked file is not taken for a copy of
// what the Lowers had at its path if it equals a file that the Layers remove from the
// Lowers, or one that they made.

import "github.com/unionkit/unionkit/internal/layer"

// Origins tells the copy-ups of the Lowers' files from what the Layers made or moved.
type Origins struct {
	view *View
	// madePaths are where a layer made a file, or moved one to.
	madePaths map[string]bool
	// movable has the files that a rename may have taken elsewhere, by what a rename keeps.
	movable map[sizeAndTime][]*File
}

type sizeAndTime struct{ size, modTime int64 }

func sizeAndTimeOf(file *File) sizeAndTime { return sizeAndTime{file.Size, file.ModTime.UnixNano()} }

// FindOrigins walks the Layers beneath the topmost. Of the Lowers' files, removed are
// those that the Layers delete or replace, as far as the caller knows.
func (v *View) FindOrigins(removed []*File) (*Origins, error) {
	o := &Origins{view: v, madePaths: map[string]bool{}, movable: map[sizeAndTime][]*File{}}
	for _, file := range removed {
		o.addMovable(file)
	}
	for index := v.top - 1; index > 0; index-- {
		err := v.eachInLayer(index, func(path string, file *File) error {
			isCopyUp, err := o.IsCopyUp(file)
			if isCopyUp || err != nil {
				return err
			}
			o.madePaths[path] = true
			o.addMovable(file)
			return v.opts.Budget.AddBytes(file.Footprint() + len(path))
		})
		if err != nil {
			return nil, err
		}
	}
	return o, nil
}

func (o *Origins) addMovable(file *File) {
	if file.Type != layer.TypeDir {
		key := sizeAndTimeOf(file)
		o.movable[key] = append(o.movable[key], file)
	}
}

// IsCopyUp reports whether a file of the Layers began as a copy of what the Lowers had
// at its path.
func (o *Origins) IsCopyUp(file *File) (bool, error) {
	if !file.Private.MarksCopy() || o.madePaths[file.StoredPath()] {
		return false, nil
	}
	for _, other := range o.movable[sizeAndTimeOf(file)] {
		if other.StoredPath() == file.StoredPath() {
			continue
		}
		same, err := o.view.SameContents(file, other)
		if same || err != nil {
			return false, err
		}
	}
	return true, nil
}
