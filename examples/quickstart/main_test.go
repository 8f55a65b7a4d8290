package main

func Example() {
	main()
	// Output:
	// order.created 1001: sent
	// order.created 1002: attempt 1 failed
	// order.shipped 1001: sent
	// order.created 1002: attempt 2 failed
	// order.created 1002: attempt 3 failed
	// dead letter 1002 from emails (delivery_limit): mailbox is full
}
