package match

import (
	"math"
	"math/rand/v2"
	"reflect"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/warren/warren/internal/field"
)

var long = strings.Repeat("long", 100)

// Values are equal just if they are in the same row. Apart from the timestamp
// and the order within a table, this is what RabbitMQ 4.2.5 does.
var equalValues = [][]any{
	{7, int8(7), uint8(7), int16(7), uint16(7), int32(7), uint32(7)},
	{-1, int8(-1)},
	{uint8(255)},
	{0},
	{1},
	{7.0, float32(7)},
	{0.1},
	{float32(0.1)},
	{0.0},
	{math.Copysign(0, -1)},
	{field.Decimal{Value: 7}},
	{field.Decimal{Scale: 1, Value: 70}},
	{time.Unix(7, 0)},
	{true},
	{false},
	{""},
	{"7", []byte("7")},
	{long, []byte(long)},
	{long + "er"},
	{[]any{}, table{}},
	{[]any{7}},
	{[]any{1, 2}},
	{[]any{2, 1}},
	{[]any{int8(1), int8(2)}},
	{[]any{"ab"}, []string{"ab"}},
	{[]any{[]byte("ab")}},
	{table{"a": 1, "b": 2, "c": 3}},
	{table{"a": 2, "b": 1, "c": 3}},
	{table{"a": int8(1), "b": 2, "c": 3}},
}

func TestHeaderEquality(t *testing.T) {
	tab := NewHeaders[int]()
	for row, values := range equalValues {
		for _, v := range values {
			tab.Add(&Binding[int]{Args: encode(table{"n": v}), Dest: row})
		}
	}
	for row, values := range equalValues {
		for _, v := range values {
			got := tab.Match(nil, "", encode(table{"n": v}))
			assert.Len(t, got, len(values), "%#v", v)
			assert.Subset(t, []int{row}, got, "%#v", v)
		}
	}
}

func naiveHeaders(b *Binding[int], _ string, headers []byte) bool {
	plain := func(v field.Value) any {
		if n, ok := v.Int(); ok {
			return n
		}
		return v.Any()
	}
	for name, want := range field.Entries(b.Args) {
		if !b.WithX && strings.HasPrefix(string(name), "x-") {
			continue
		}
		got, ok := field.Lookup(headers, string(name))
		ok = ok && (want.Kind == field.KindVoid || reflect.DeepEqual(plain(want), plain(got)))
		if ok == b.Any {
			return ok
		}
	}
	return !b.Any
}

func TestHeadersAgainstModel(t *testing.T) {
	random := func(r *rand.Rand, most int) []byte {
		h := table{}
		for range r.IntN(most + 1) {
			h[pick(r, "a", "b", "c", "", "x-a")] = pick[any](r, nil, 1, int8(1), 2, "1", long, table{"p": 1, "q": 2})
		}
		return encode(h)
	}
	model{
		table: NewHeaders[int],
		binding: func(r *rand.Rand) Binding[int] {
			return Binding[int]{Args: random(r, 4), Any: r.IntN(3) == 0, WithX: r.IntN(2) == 0}
		},
		message: func(r *rand.Rand) (string, []byte) { return "", random(r, 10) },
		matches: naiveHeaders,
	}.check(t)
}

func TestHeadersRepeatedAndNumerous(t *testing.T) {
	args := table{}
	for i := range 20_000 {
		args[strconv.Itoa(i)] = i
	}
	twice := append(encode(args), encode(args)...)
	for _, anyOf := range []bool{false, true} {
		tab, b := NewHeaders[int](), &Binding[int]{Args: twice, Any: anyOf}
		tab.Add(b)
		assert.NotEmpty(t, tab.Match(nil, "", twice))
		assert.Equal(t, anyOf, len(tab.Match(nil, "", encode(table{"5": 5}))) == 1)
		tab.Remove(b)
		assert.Empty(t, tab.Match(nil, "", twice))
	}
}
