// Package page tests the admin page in headless Chromium, which it looks for on the PATH.
//
//	go test ./page
//	go test ./page -run Screenshots -shots DIR
package page
