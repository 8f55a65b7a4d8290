package storage

import "os"

// allocate gives an empty file size bytes of real space without writing them.
// Files on Windows are sparse only on request.
func allocate(f *os.File, size int64) error { return f.Truncate(size) }
