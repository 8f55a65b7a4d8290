package main

func Example() {
	main()
	// Output:
	// 5a1e0f0c9d3b4e7fa2c8b6d4e1f30977 shop=eu POST /orders: ok
	// 5a1e0f0c9d3b4e7fa2c8b6d4e1f30977 shop=eu   send orders: ok
	// 5a1e0f0c9d3b4e7fa2c8b6d4e1f30977 shop=eu     process orders, attempt 1: the bank is busy
	// 5a1e0f0c9d3b4e7fa2c8b6d4e1f30977 shop=eu     process orders, attempt 2: ok
	// 5a1e0f0c9d3b4e7fa2c8b6d4e1f30977 shop=eu       send receipts: ok
	// 5a1e0f0c9d3b4e7fa2c8b6d4e1f30977 shop=eu         process receipts, attempt 1: ok
}
