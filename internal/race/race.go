// Package race lets tests size themselves for the race detector, which slows them tenfold.
package race

// Scale returns how many of n random cases to run. The run without the detector has them all.
func Scale[N int | uint64](n N) N {
	if Enabled {
		return (n + 3) / 4
	}
	return n
}
