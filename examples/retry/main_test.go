package main

func Example() {
	main()
	// Output:
	// empty, attempt 1: nothing to send
	// paid, attempt 1: connection refused
	// paid, attempt 2: connection refused
	// paid, attempt 3: connection refused
	// empty is dead (rejected): nothing to send
	// paid is dead (delivery_limit): connection refused
	// redriven: 1
	// paid, attempt 1: sent
}
