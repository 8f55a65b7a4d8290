package match

import (
	"math/rand/v2"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
)

func naiveTopic(pattern, key string) bool {
	split := func(s string) []string {
		if s == "" {
			return nil
		}
		return strings.Split(s, ".")
	}
	words := split(key)
	// ok[i] says whether the pattern so far matches the first i words.
	ok := make([]bool, len(words)+1)
	ok[0] = true
	for _, p := range split(pattern) {
		next := make([]bool, len(ok))
		for i := range next {
			if p == "#" {
				next[i] = ok[i] || i > 0 && next[i-1]
			} else {
				next[i] = i > 0 && ok[i-1] && (p == "*" || p == words[i-1])
			}
		}
		ok = next
	}
	return ok[len(words)]
}

func matchTopic(pattern, key string) []int {
	tab := NewTopic[int]()
	tab.Add(&Binding[int]{Key: pattern})
	return tab.Match(nil, key, nil)
}

func TestTopicAgainstModel(t *testing.T) {
	phrase := func(r *rand.Rand, most int, from ...string) string {
		words := make([]string, r.IntN(most+1))
		for i := range words {
			words[i] = pick(r, from...)
		}
		s := strings.Join(words, ".")
		return s[:min(len(s), maxKey)]
	}
	model{
		table: NewTopic[int],
		binding: func(r *rand.Rand) Binding[int] {
			return Binding[int]{Key: phrase(r, 6, "a", "bb", "", "*", "#", "#", "a*")}
		},
		message: func(r *rand.Rand) (string, []byte) {
			return phrase(r, pick(r, 3, 5, 8, 160), "a", "a", "bb", "", "*", "#", "a*"), nil
		},
		matches: func(b *Binding[int], key string, _ []byte) bool { return naiveTopic(b.Key, key) },
	}.check(t)
}

func TestTopicAsInRabbitMQ(t *testing.T) {
	for pattern, keys := range map[string]struct{ yes, no []string }{
		"":      {[]string{""}, []string{"a", "."}},
		"*":     {[]string{"a"}, []string{"", ".", "a.b"}},
		"#":     {[]string{"", ".", "a.b.c"}, nil},
		"a.*":   {[]string{"a.b", "a."}, []string{"a", "a.b.c"}},
		"#.z":   {[]string{"z", ".z", "a.b.z"}, []string{"z.a"}},
		"a.#.b": {[]string{"a.b", "a..b", "a.b.b"}, []string{"a", "a.b.c"}},
		"*.#.*": {[]string{".", "a.b.c"}, []string{"", "a"}},
		"a*.b#": {[]string{"a*.b#"}, []string{"ax.b"}},
	} {
		for _, key := range keys.yes {
			assert.Len(t, matchTopic(pattern, key), 1, "%q on %q", pattern, key)
		}
		for _, key := range keys.no {
			assert.Empty(t, matchTopic(pattern, key), "%q on %q", pattern, key)
		}
	}
}

// With backtracking, these would never end.
func TestTopicWithManyHashes(t *testing.T) {
	key := strings.Repeat("a.", 127) + "a"
	assert.Len(t, matchTopic(strings.Repeat("#.a.", 63)+"#", key), 1)
	assert.Empty(t, matchTopic(strings.Repeat("#.a.", 63)+"b", key))
	assert.Len(t, matchTopic(strings.Repeat("#.", 127)+"*", strings.Repeat(".", maxKey)), 1)
}

func FuzzTopic(f *testing.F) {
	f.Add("a.#.*.b", "a.b.c.b")
	f.Add("#..#", strings.Repeat(".", maxKey))
	f.Fuzz(func(t *testing.T, pattern, key string) {
		want := len(key) <= maxKey && naiveTopic(pattern, key)
		assert.Equal(t, want, len(matchTopic(pattern, key)) == 1)
	})
}
