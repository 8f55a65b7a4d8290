package main

func Example() {
	main()
	// Output:
	// tea: price 2.50
	// caviar: error not in stock
}
