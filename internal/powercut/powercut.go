// Package powercut shows tests what a folder might hold after a power cut.
//
// A [Disk] is told of each operation on a real folder, and so knows how much of
// each file and which of each folder's names have been synced. It assumes that
// synced bytes are never changed, and nothing at all about the order in which the
// rest reaches the disk.
package powercut

import (
	"errors"
	"io/fs"
	"maps"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"sync"
)

// A Disk follows one folder. It is safe for concurrent use.
type Disk struct {
	root, shadow string

	mu    sync.Mutex
	top   *node
	files []*node
}

// A node is a file or a folder.
type node struct {
	info   fs.FileInfo
	link   string // a second name for a file, which outlives its deletion
	synced int64
	// A folder's names as they were last synced, and the folders seen in it.
	names, folders map[string]*node
}

func newFolder() *node { return &node{folders: map[string]*node{}} }

// Watch follows the folder root, whose present content counts as synced. Shadow
// is an empty folder on the same file system, for the Disk's own use.
func Watch(root, shadow string) (*Disk, error) {
	d := &Disk{root: root, shadow: shadow, top: newFolder()}
	return d, filepath.WalkDir(root, func(path string, _ fs.DirEntry, err error) error {
		return errors.Join(err, d.Observe("sync", path))
	})
}

// Observe notes an operation that is about to succeed. It fits storage.Config.Fault.
func (d *Disk) Observe(op, path string) error {
	rel, err := filepath.Rel(d.root, path)
	if err != nil || !filepath.IsLocal(rel) || op != "sync" && op != "create" {
		return err
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	n, err := d.find(d.folder(filepath.Dir(rel)), path)
	switch {
	case n == nil:
	case op == "create":
		n.synced = 0
	case n.link != "":
		n.synced = n.info.Size()
	default:
		n.names, err = d.list(n, path)
	}
	return err
}

func (d *Disk) folder(rel string) *node {
	if rel == "." {
		return d.top
	}
	return d.folder(filepath.Dir(rel)).child(filepath.Base(rel))
}

func (n *node) child(name string) *node {
	if n.folders[name] == nil {
		n.folders[name] = newFolder()
	}
	return n.folders[name]
}

// find returns the node now at path, or nil. It leaves out the store's reserve,
// which is large and holds nothing.
func (d *Disk) find(parent *node, path string) (*node, error) {
	if path == d.root {
		return d.top, nil
	}
	if info, err := os.Lstat(path); err == nil {
		if info.IsDir() {
			return parent.child(info.Name()), nil
		}
		if n := d.known(info); n != nil {
			return n, nil
		}
	}
	if filepath.Base(path) == "reserve" {
		return nil, nil
	}
	// Linking first keeps hold of the file even if it is being replaced.
	link := filepath.Join(d.shadow, strconv.Itoa(len(d.files)))
	if err := os.Link(path, link); errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	info, err := os.Stat(link)
	if err != nil {
		return nil, err
	}
	if n := d.known(info); n != nil {
		return n, os.Remove(link)
	}
	d.files = append(d.files, &node{info: info, link: link})
	return d.files[len(d.files)-1], nil
}

// known returns the node of a file that has been seen before, brought up to date, or nil.
func (d *Disk) known(info fs.FileInfo) *node {
	for _, n := range slices.Backward(d.files) {
		if os.SameFile(n.info, info) {
			n.info = info
			return n
		}
	}
	return nil
}

func (d *Disk) list(folder *node, path string) (map[string]*node, error) {
	entries, err := os.ReadDir(path)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	names := map[string]*node{}
	for _, e := range entries {
		n, err := d.find(folder, filepath.Join(path, e.Name()))
		if err != nil {
			return nil, err
		}
		if n != nil {
			names[e.Name()] = n
		}
	}
	return names, nil
}

// Cut fills the folder to with what a power cut might leave now. Each unsynced
// change to a name is kept or undone. Unsynced bytes are kept, cut off or zeroed,
// wholly or in part.
func (d *Disk) Cut(to string, random *rand.Rand) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.cutFolder(d.top, d.root, to, random)
}

func (d *Disk) cutFolder(folder *node, path, to string, random *rand.Rand) error {
	now, err := d.list(folder, path)
	if err := errors.Join(err, os.MkdirAll(to, 0o700)); err != nil {
		return err
	}
	all := maps.Clone(now)
	maps.Copy(all, folder.names)
	for _, name := range slices.Sorted(maps.Keys(all)) {
		n := now[name]
		if random.IntN(2) == 0 {
			n = folder.names[name]
		}
		switch {
		case n == nil:
		case n.link == "":
			err = d.cutFolder(n, filepath.Join(path, name), filepath.Join(to, name), random)
		default:
			err = n.cutFile(filepath.Join(to, name), random)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (n *node) cutFile(to string, random *rand.Rand) error {
	const sector = 512
	b, err := os.ReadFile(n.link)
	if err != nil {
		return err
	}
	synced := min(int(n.synced), len(b))
	switch random.IntN(5) {
	case 0:
		b = b[:synced]
	case 1:
		b = b[:synced+random.IntN(len(b)-synced+1)]
	case 2:
		clear(b[synced:])
	case 3:
		for at := synced; at < len(b); at += sector - at%sector {
			if random.IntN(4) == 0 {
				clear(b[at:min(at+sector-at%sector, len(b))])
			}
		}
	}
	return os.WriteFile(to, b, 0o600)
}
