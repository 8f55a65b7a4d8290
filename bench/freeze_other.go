//go:build !unix

package main

import "os"

// freeze cannot be sent here, so its row fails.
var freeze = os.Interrupt
