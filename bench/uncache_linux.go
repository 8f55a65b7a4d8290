package main

import (
	"os"

	"golang.org/x/sys/unix"
)

const canUncache = true

// uncache makes the next read of a synced file come from the disk.
func uncache(f *os.File) { check(unix.Fadvise(int(f.Fd()), 0, 0, unix.FADV_DONTNEED)) }
