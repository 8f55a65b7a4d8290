package storage

import (
	"os"

	"golang.org/x/sys/unix"
)

// allocate gives an empty file size bytes of real space without writing them.
func allocate(f *os.File, size int64) error {
	request := unix.Fstore_t{Flags: unix.F_ALLOCATEALL, Posmode: unix.F_PEOFPOSMODE, Length: size}
	if err := unix.FcntlFstore(f.Fd(), unix.F_PREALLOCATE, &request); err != nil {
		return err
	}
	return f.Truncate(size)
}
