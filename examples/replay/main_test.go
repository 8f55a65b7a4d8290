package main

func Example() {
	main()
	// Output:
	// lag: 3
	// from history: map[current:40 savings:130]
	// lag: 1
	// after one more: map[current:45 savings:130]
	// lag: 4
	// after the fix: map[current:45 savings:70]
}
