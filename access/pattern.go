package access

import lookaround "github.com/warren/warren/internal/pattern"

const everything = ".*"

type pattern struct {
	source  string
	matches func(name string) bool
}

func always(string) bool { return true }

// matcher compiles a regular expression. Unlike a policy's, the empty one matches nothing.
func matcher(expr string) (func(string) bool, error) {
	switch expr {
	case "":
		return func(string) bool { return false }, nil
	case everything:
		return always, nil
	}
	compiled, err := lookaround.Compile(expr)
	if err != nil {
		return nil, err
	}
	return compiled.Match, nil
}
