//go:build unix

package main

import "syscall"

const freeze = syscall.SIGSTOP
