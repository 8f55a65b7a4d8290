// Package crashtest holds the tests of what a durable broker promises: it kills,
// starves and damages one, and then accounts for every message through the public API.
package crashtest
