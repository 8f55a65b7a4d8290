package storage

import (
	"errors"
	"fmt"
	"os"
	"sync"
	"sync/atomic"
)

const (
	minReserve = 20 << 20
	// The reserve grows in steps, and keeps a margin for the records that are on their way.
	reserveStep   = 4 << 20
	reserveMargin = 2 * reserveStep
)

// A reserve is disk space that is given back when a write fails, to make room
// for the checkpoint that repairs the store. Its file outlives Close, so that a
// store can be drained even if the disk filled while it was closed.
type reserve struct {
	disk disk
	owed atomic.Int64 // what that checkpoint would write
	held atomic.Int64 // 0 once released; mu guards changes
	mu   sync.Mutex
}

// Reserve says about how many bytes of records and blocks a checkpoint would
// write now. The store sets that much disk aside before it next writes the
// journal, so that a full disk can be drained. It costs one atomic store.
func (s *Store) Reserve(bytes int64) { s.reserve.owed.Store(bytes) }

// TrimReserve gives back what is set aside beyond the last call to Reserve.
func (s *Store) TrimReserve() {
	r := &s.reserve
	r.mu.Lock()
	defer r.mu.Unlock()
	if size := r.wanted(); r.held.Load() > size+reserveMargin && os.Truncate(r.disk.path(reserveName), size) == nil {
		r.held.Store(size)
	}
}

func (r *reserve) wanted() int64 {
	return max(minReserve, (r.owed.Load()+reserveMargin)/reserveStep*reserveStep)
}

// take sets the least reserve aside, or takes over the one that is there.
func (r *reserve) take() error {
	r.mu.Lock()
	defer r.mu.Unlock()
	path := r.disk.path(reserveName)
	if info, err := os.Stat(path); err == nil && info.Size() >= minReserve {
		r.held.Store(info.Size())
		return nil
	}
	f, err := r.disk.create(path)
	return r.fill(f, err, minReserve)
}

// keepUp grows the reserve to what is wanted, unless it has been released.
func (r *reserve) keepUp() error {
	if r.wanted() <= r.held.Load() {
		return nil
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.held.Load() == 0 {
		return nil
	}
	f, err := r.disk.reopen(r.disk.path(reserveName), r.held.Load())
	if errors.Is(err, os.ErrNotExist) { // someone was short of space
		f, err = r.disk.create(r.disk.path(reserveName))
	}
	return r.fill(f, err, r.wanted())
}

// fill extends and closes a file, unless opening it failed.
func (r *reserve) fill(f *file, err error, size int64) error {
	if err == nil {
		for err == nil && f.size < size {
			err = f.extend(reserveStep)
		}
		err = errors.Join(err, f.os.Close())
	}
	if err != nil {
		return fmt.Errorf("reserving %d MiB in %s: %w", size>>20, r.disk.root, err)
	}
	r.held.Store(f.size)
	return nil
}

// extend adds real space to the end of a file, without writing it if the system can.
func (f *file) extend(n int64) error {
	if err := f.disk.allow("write", f.os.Name()); err != nil {
		return err
	}
	err := allocate(f.os, f.size, n)
	if errors.Is(err, errors.ErrUnsupported) {
		_, err = f.os.WriteAt(make([]byte, n), f.size)
	}
	f.size += n
	return err
}

// release does its best: the disk is already in trouble.
func (r *reserve) release() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.held.Store(0)
	_ = remove(r.disk.path(reserveName))
}
