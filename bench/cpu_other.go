//go:build !unix

package main

import (
	"errors"
	"time"
)

func cpuTime() time.Duration {
	check(errors.New("-cpu needs a Unix system"))
	return 0
}
