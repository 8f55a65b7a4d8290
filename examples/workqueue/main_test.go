package main

func Example() {
	main()
	// Output:
	// resized [0.jpg 1.jpg 2.jpg 3.jpg 4.jpg 5.jpg 6.jpg 7.jpg]
}
