//go:build !linux

package main

import "os"

const canUncache = false

func uncache(*os.File) {}
