package main

func Example() {
	main()
	// Output:
	// relaying 2 rows
	// relaying 3 rows
	// dropped 2 repeats
	// order 1001 created
	// order 1002 created
	// order 1001 paid
}
