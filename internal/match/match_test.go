package match

import (
	"fmt"
	"math/rand/v2"
	"runtime"
	"slices"
	"strconv"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/warren/warren/internal/field"
)

type table = map[string]any

func encode(t table) []byte {
	b, err := field.AppendTable(nil, t)
	if err != nil {
		panic(err)
	}
	return b
}

func pick[T any](r *rand.Rand, from ...T) T { return from[r.IntN(len(from))] }

// model is a naive statement of what a kind of table does.
type model struct {
	table   func() Table[int]
	binding func(*rand.Rand) Binding[int]
	message func(*rand.Rand) (string, []byte)
	matches func(b *Binding[int], key string, headers []byte) bool
}

// check compares a table with the model while it fills and empties at random.
func (m model) check(t *testing.T) {
	t.Helper()
	matched := 0
	for seed := range uint64(20) {
		r, tab := rand.New(rand.NewPCG(seed, 0)), m.table()
		var live []*Binding[int]
		for step := range 400 {
			if filling := step/100%2 == 0; len(live) == 0 || filling == (r.IntN(5) > 0) {
				b := m.binding(r)
				b.Dest = step
				tab.Add(&b)
				live = append(live, &b)
			} else {
				i := r.IntN(len(live))
				tab.Remove(live[i])
				live = slices.Delete(live, i, i+1)
			}
			key, headers := m.message(r)
			want := []int{-1}
			for _, b := range live {
				if m.matches(b, key, headers) {
					want = append(want, b.Dest)
				}
			}
			got := tab.Match([]int{-1}, key, headers)
			slices.Sort(got)
			require.Equal(t, want, slices.Compact(got), "seed %d, step %d, key %q, headers %q", seed, step, key, headers)
			matched += len(want) - 1
		}
	}
	assert.Greater(t, matched, 1000, "too few matches to prove anything")
}

func TestDirectAndFanoutAgainstModel(t *testing.T) {
	key := func(r *rand.Rand) string { return pick(r, "", "a", "A", "a.b", "#", strconv.Itoa(r.IntN(40))) }
	m := model{
		table:   NewDirect[int],
		binding: func(r *rand.Rand) Binding[int] { return Binding[int]{Key: key(r)} },
		message: func(r *rand.Rand) (string, []byte) { return key(r), nil },
		matches: func(b *Binding[int], key string, _ []byte) bool { return b.Key == key },
	}
	m.check(t)
	m.table, m.matches = NewFanout[int], func(*Binding[int], string, []byte) bool { return true }
	m.check(t)
}

// shape is a family of bindings, with a message that matches the i-th.
type shape struct {
	name    string
	table   func() Table[int]
	binding func(i int) Binding[int]
	message func(i int) (string, []byte)
	broad   bool // a message concerns every binding
}

func keyed(name string, tab func() Table[int], pattern, key string) shape {
	return shape{
		name: name, table: tab,
		binding: func(i int) Binding[int] { return Binding[int]{Key: fmt.Sprintf(pattern, i)} },
		message: func(i int) (string, []byte) { return fmt.Sprintf(key, i), nil },
	}
}

func headed(name string, anyOf bool, args func(int) table) shape {
	return shape{
		name: name, table: NewHeaders[int],
		binding: func(i int) Binding[int] { return Binding[int]{Args: encode(args(i)), Any: anyOf} },
		message: func(i int) (string, []byte) { return "", encode(args(i)) },
	}
}

func oneKey(name string, tab func() Table[int]) shape {
	return shape{
		name: name, table: tab, broad: true,
		binding: func(i int) Binding[int] { return Binding[int]{Key: "1", Name: strconv.Itoa(i)} },
		message: func(int) (string, []byte) { return "1", nil },
	}
}

var shapes = []shape{
	keyed("direct", NewDirect[int], "key-%d", "key-%d"),
	keyed("topic", NewTopic[int], "orders.%d.*", "orders.%d.created"),
	keyed("topic-hashes", NewTopic[int], "#.%d.#", "orders.%d.created"),
	headed("headers-common-pair", false, func(i int) table { return table{"app": "shop", "tenant": i} }),
	headed("headers-grid", false, func(i int) table { return table{"row": i / 300, "column": i % 300} }),
	headed("headers-nested", false, func(i int) table { return table{"t": table{"a": []any{i}, "b": "c"}, "v": nil} }),
	headed("headers-any", true, func(i int) table { return table{"a": i, "b": i} }),
	oneKey("direct-one-key", NewDirect[int]),
	oneKey("topic-one-key", NewTopic[int]),
	oneKey("headers-one-key", NewHeaders[int]),
	oneKey("fanout", NewFanout[int]),
	oneKey("hash", NewHash[int]),
}

func (s shape) bindings(n int) []Binding[int] {
	all := make([]Binding[int], n)
	for i := range all {
		all[i] = s.binding(i)
		all[i].Dest = i
	}
	return all
}

func (s shape) filled(all []Binding[int]) Table[int] {
	tab := s.table()
	for i := range all {
		tab.Add(&all[i])
	}
	return tab
}

func TestMatchDoesNotAllocate(t *testing.T) {
	for _, s := range shapes {
		for _, n := range []int{1, 100} {
			tab, dst := s.filled(s.bindings(n)), make([]int, 0, 100)
			key, headers := s.message(0)
			assert.Zero(t, testing.AllocsPerRun(20, func() { dst = tab.Match(dst[:0], key, headers) }), s.name)
			assert.NotEmpty(t, dst, s.name)
		}
	}
}

func TestRemovalReturnsMemory(t *testing.T) {
	heap := func() int64 {
		var m runtime.MemStats
		runtime.GC()
		runtime.ReadMemStats(&m)
		return int64(m.HeapAlloc)
	}
	for _, s := range shapes {
		all := s.bindings(20_000)
		before := heap()
		tab := s.filled(all)
		for i := 3; i < len(all); i++ {
			tab.Remove(&all[i])
		}
		assert.Less(t, heap()-before, int64(64<<10), s.name)
		key, headers := s.message(0)
		assert.NotEmpty(t, tab.Match(nil, key, headers), s.name)
		runtime.KeepAlive(all)
	}
}

// BenchmarkMatch routes messages for 10 of the bindings, which stay in the
// processor's cache, and for all of them in random order, which do not.
func BenchmarkMatch(b *testing.B) {
	for _, s := range shapes {
		for _, size := range [][2]int{{10, 10}, {100_000, 10}, {100_000, 100_000}} {
			n, used := size[0], size[1]
			if s.broad && used > 10 {
				continue
			}
			b.Run(fmt.Sprintf("%s/bindings=%d/used=%d", s.name, n, used), func(b *testing.B) {
				tab := s.filled(s.bindings(n))
				keys, headers := make([]string, used), make([][]byte, used)
				for i, j := range rand.Perm(n)[:used] {
					keys[i], headers[i] = s.message(j)
				}
				var dst []int
				b.ReportAllocs()
				for i := 0; b.Loop(); i++ {
					dst = tab.Match(dst[:0], keys[i%used], headers[i%used])
				}
			})
		}
	}
}

func BenchmarkRebind(b *testing.B) {
	for _, s := range shapes {
		for _, n := range []int{1000, 100_000} {
			b.Run(fmt.Sprintf("%s/bindings=%d", s.name, n), func(b *testing.B) {
				all := s.bindings(n)
				tab := s.filled(all)
				for i := 0; b.Loop(); i++ {
					tab.Remove(&all[i%n])
					tab.Add(&all[i%n])
				}
			})
		}
	}
}
