package stream

import (
	"math"
	"slices"
	"sort"

	"github.com/warren/warren/internal/codec"
)

// maxOffset is beyond any stream, and leaves room to add to it.
const maxOffset = 1 << 62

// A span is the offsets from one up to, but not including, another.
type span struct{ from, to int64 }

func (r span) size() int64 { return r.to - r.from }

func (r *span) code(c *codec.Codec) {
	codec.Int(c, &r.from)
	codec.Int(c, &r.to)
}

// spans are a set of offsets: in order, and neither touching nor empty.
type spans []span

func (l *spans) add(r span) {
	s := *l
	switch n := len(s); {
	case r.size() <= 0:
	case n == 0 || s[n-1].to < r.from:
		*l = append(*l, r)
	case s[n-1].from <= r.from:
		s[n-1].to = max(s[n-1].to, r.to)
	default:
		i := sort.Search(n, func(i int) bool { return s[i].to >= r.from })
		j := i
		for ; j < n && s[j].from <= r.to; j++ {
			r = span{min(r.from, s[j].from), max(r.to, s[j].to)}
		}
		*l = slices.Replace(s, i, j, r)
	}
}

func (l *spans) remove(r span) {
	s := *l
	i := 0
	if len(s) > 0 && s[0].to <= r.from {
		i = sort.Search(len(s), func(i int) bool { return s[i].to > r.from })
	}
	j := i
	for j < len(s) && s[j].from < r.to {
		j++
	}
	if i == j || r.size() <= 0 {
		return
	}
	switch before, after := (span{s[i].from, r.from}), (span{r.to, s[j-1].to}); {
	case before.size() > 0 && after.size() > 0:
		*l = slices.Replace(s, i, j, before, after)
	case before.size() > 0:
		*l = slices.Replace(s, i, j, before)
	case after.size() > 0 && j == i+1:
		s[i] = after
	case after.size() > 0:
		*l = slices.Replace(s, i, j, after)
	default:
		*l = slices.Delete(s, i, j)
	}
}

func (l spans) size() (n int64) {
	for _, r := range l {
		n += r.size()
	}
	return n
}

// complement returns all other offsets.
func (l spans) complement() spans {
	rest := spans{{0, math.MaxInt64}}
	for _, r := range l {
		rest.remove(r)
	}
	return rest
}
