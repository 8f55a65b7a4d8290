package main

func Example() {
	main()
	// Output:
	// orders has 3 replicas
	// order 1: confirmed on one node, received on another
	// order 2: confirmed on one node, received on another
	// the leader stops without warning
	// order 3: confirmed on one node, received on another
	// order 4: confirmed on one node, received on another
}
