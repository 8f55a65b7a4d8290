package envelope

import (
	"bytes"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
)

var notes = Notes{
	OrderingKey: "key", DedupID: "id", TTL: 1, Nanos: 2, Attempts: 3, CC: []string{"a"}, BCC: []string{"b", ""},
	Deaths: []Death{{Queue: "q", Exchange: "x", RoutingKeys: []string{"k"}, Reason: 1, Count: 2, First: 3, Last: 4, Expiration: "5", Error: "e", Origin: true}},
}

func full() []byte {
	const before = "other bytes"
	data := Begin([]byte(before), "orders", strings.Repeat("k", 255))
	data = AppendProperties(AppendNotes(data, len(before), &notes), len(before), []byte("properties"))
	return append(data, "body"...)[len(before):]
}

func TestParts(t *testing.T) {
	var v View
	v.Open(full())
	assert.Equal(t, "orders", string(v.Exchange))
	assert.Len(t, v.RoutingKey, 255)
	assert.Equal(t, "properties", string(v.Properties))
	assert.Equal(t, "body", string(v.Body))
	assert.Equal(t, "key", string(OrderingKey(full())))
	var got Notes
	got.Parse(v.Notes)
	assert.Equal(t, notes, got)
	assert.False(t, got.Empty())

	v.Open(Begin(nil, "", ""))
	got.Parse(v.Notes)
	assert.True(t, got.Empty())
	assert.Empty(t, v.Body)
}

func FuzzWithErrorKeepsTheRest(f *testing.F) {
	f.Add(full())
	f.Add(Begin(nil, "", "k"))
	f.Fuzz(func(t *testing.T, data []byte) {
		var before, after View
		var n Notes
		before.Open(data)
		after.Open(WithError(data, "why"))
		n.Parse(after.Notes)
		assert.Equal(t, "why", n.Error)
		assert.Equal(t, string(OrderingKey(data)), n.OrderingKey)
		assert.True(t, bytes.Equal(before.RoutingKey, after.RoutingKey) && bytes.Equal(before.Properties, after.Properties) && bytes.Equal(before.Body, after.Body))
	})
}
