package main

func Example() {
	main()
	// Output:
	// errors: card declined
	// errors: bank timed out
	// errors: index missing
	// eu-pager: card declined
	// payments: card declined
	// payments: bank timed out
	// payments: refund sent
	// rest: cache warm
}
