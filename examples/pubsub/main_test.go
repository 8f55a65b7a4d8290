package main

func Example() {
	main()
	// Output:
	// screen: ada signed in
	// subscriptions left: 1
	// audit: ada signed in
	// audit: ada signed out
}
