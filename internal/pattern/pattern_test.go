package pattern

import (
	"math/rand/v2"
	"regexp"
	"strings"
	"testing"

	"github.com/dlclark/regexp2"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestUsualPatterns(t *testing.T) {
	for _, c := range []struct{ expr, yes, no string }{
		{``, "a amq.gen", ""},
		{`^orders\.`, "orders.eu", "orders my.orders.eu"},
		{`^(?!amq\.).*`, "orders amq amqp.x x.amq.", "amq.gen-1 amq.direct"},
		{`^(?!amq\.|dead$).*`, "orders deadly", "dead amq.topic"},
		{`^(?!(amq\.)|(.*_fanout_)|(reply_)).*`, "nova", "amq.x a_fanout_b reply_1"},
		{`^((?!\.dlq).)*$`, "a a.dl", "a.dlq a.dlq.b"},
		{`^app\.(?!.*\.dead$)`, "app.a app.dead.x", "app.a.dead other"},
		{`.*(?<!\.dlq)$`, "a a.dlq.b", "a.dlq"},
		{`(?<=^é)t(?=é$)`, "été", "ete étés"},
		{`(?i)^(?!AMQ)`, "x", "amq Amq"},
		{`^(?!a(?!b))`, "ab c", "a ac"},
		{`^[(?!]\(?!\Q(?=\E(?!x)`, "?(!(?= !!(?=y", "P!(?= !!(?=x"},
		{`^[]x[:digit:](?=]+(?!y)$`, "]1(?=", "P 0ahead"},
	} {
		p, err := Compile(c.expr)
		require.NoError(t, err, c.expr)
		for name := range strings.FieldsSeq(c.yes) {
			assert.True(t, p.Match(name), "%s on %s", c.expr, name)
		}
		for name := range strings.FieldsSeq(c.no) {
			assert.False(t, p.Match(name), "%s on %s", c.expr, name)
		}
	}
}

func TestRefusals(t *testing.T) {
	for _, expr := range []string{`(a)\1`, `(?>a)b`, `a++`, `(?(1)a|b)`} {
		_, err := Compile(expr)
		assert.ErrorIs(t, err, ErrUnsupported, expr)
	}
	for _, expr := range []string{`(`, `(?!a`, `*`, `[a`, `a**`, `a\`, strings.Repeat("a", MaxLength+1), strings.Repeat("a{1000}", 200)} {
		_, err := Compile(expr)
		require.Error(t, err, expr)
		assert.NotErrorIs(t, err, ErrUnsupported, expr)
	}
}

func TestNothingBacktracks(t *testing.T) {
	p, err := Compile(`^((?!(a*)*b)(a*)*)*c`)
	require.NoError(t, err)
	assert.False(t, p.Match(strings.Repeat("a", 255)))
}

func randomExpr(r *rand.Rand, depth int) string {
	pick := func(from ...string) string { return from[r.IntN(len(from))] }
	var expr strings.Builder
	for range 1 + r.IntN(3) {
		switch n := r.IntN(8); {
		case n == 0:
			expr.WriteString(pick("^", "$", "|"))
		case n < 5 || depth == 0:
			expr.WriteString(pick("a", "b", "ab", "aab", ".", `\.`, "[^a]") + pick("", "", "*", "?", "+"))
		case n < 7:
			expr.WriteString(pick("(?=", "(?!", "(?<=", "(?<!") + randomExpr(r, depth-1) + ")")
		default:
			expr.WriteString("(" + randomExpr(r, depth-1) + ")" + pick("", "*", "{2}"))
		}
	}
	return expr.String()
}

func TestAgreesWithBacktracking(t *testing.T) {
	r := rand.New(rand.NewPCG(1, 2))
	for range 3000 {
		expr := randomExpr(r, 3)
		p, err := Compile(expr)
		require.NoError(t, err, expr)
		reference := regexp2.MustCompile(expr, regexp2.RE2)
		for range 10 {
			name := make([]byte, r.IntN(7))
			for i := range name {
				name[i] = "aab."[r.IntN(4)]
			}
			want, err := reference.MatchString(string(name))
			require.NoError(t, err)
			require.Equal(t, want, p.Match(string(name)), "%s on %q", expr, name)
		}
	}
}

func FuzzCompile(f *testing.F) {
	f.Add(`^(?!amq\.).*`, "amq.gen")
	f.Add(`(?i)\bab[^c]{2,3}$`, "x ABdd")
	f.Fuzz(func(t *testing.T, expr, name string) {
		p, err := Compile(expr)
		if err != nil {
			return
		}
		got := p.Match(name)
		plain, err := regexp.Compile(expr)
		if err != nil || strings.Contains(expr, `\Q`) || strings.Contains(expr, "<0") {
			return
		}
		require.Equal(t, plain.MatchString(name), got)
		for _, opening := range []string{"(?=", "(?<="} {
			if wrapped, err := Compile(opening + expr + ")"); err == nil {
				require.Equal(t, got, wrapped.Match(name), opening)
			}
		}
	})
}
