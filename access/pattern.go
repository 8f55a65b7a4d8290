package access

import (
	"regexp"
	"time"

	"github.com/dlclark/regexp2"
)

// matchTimeout bounds a pattern that backtracks without end. Such a match is a refusal.
const matchTimeout = 250 * time.Millisecond

const everything = ".*"

type pattern struct {
	source  string
	matches func(name string) bool
}

func always(string) bool { return true }

// matcher compiles a regular expression, for matching in linear time unless it needs more than
// package regexp has.
func matcher(expr string) (func(string) bool, error) {
	switch expr {
	case "":
		return func(string) bool { return false }, nil
	case everything:
		return always, nil
	}
	if linear, err := regexp.Compile(expr); err == nil {
		return linear.MatchString, nil
	}
	timed, err := regexp2.Compile(expr, regexp2.RE2)
	if err != nil {
		return nil, err
	}
	timed.MatchTimeout = matchTimeout
	untimed := regexp2.MustCompile(expr, regexp2.RE2)
	return func(name string) bool {
		re := timed
		if fakeTime() {
			re = untimed
		}
		ok, err := re.MatchString(name)
		return ok && err == nil
	}, nil
}

// fakeTime reports whether the caller is inside testing/synctest, whose clock has no monotonic
// reading. A timeout cannot pass there, and the process-wide goroutine that regexp2 starts to
// watch for one would fail the test by outliving it.
func fakeTime() bool {
	now := time.Now()
	return now == now.Round(0) //nolint:staticcheck // == is what sees the monotonic reading
}
