// Package field is the codec for AMQP 0-9-1 field tables and basic properties,
// with RabbitMQ's type letters. It is the form in which messages are stored.
//
// An "encoded table" is a table's entries without the 4-byte length that
// precedes them on the wire.
package field

import (
	"bytes"
	"encoding/binary"
	"iter"
	"math"
	"time"
)

const (
	// MaxDepth is how deep tables and arrays may nest, counting the outermost table.
	MaxDepth = 32
	// MaxTableSize is the size in bytes of the largest table that is encoded.
	MaxTableSize = 1 << 20

	maxShortString = 255
)

// The type letters, as found in [Value.Kind].
const (
	KindVoid    = 'V'
	KindBool    = 't'
	KindInt8    = 'b'
	KindUint8   = 'B'
	KindInt16   = 's'
	KindUint16  = 'u'
	KindInt32   = 'I'
	KindUint32  = 'i'
	KindInt64   = 'l'
	KindFloat32 = 'f'
	KindFloat64 = 'd'
	KindDecimal = 'D'
	KindTime    = 'T'
	KindString  = 'S'
	KindBytes   = 'x'
	KindArray   = 'A'
	KindTable   = 'F'

	// kindSpecInt64 is the specification's letter for an int64. It is read, never written.
	kindSpecInt64 = 'L'
)

var be = binary.BigEndian

// Decimal is the number Value / 10^Scale.
type Decimal struct {
	Scale uint8
	Value int32
}

// Value is a view of one value in a checked table. Data has no length prefix,
// so the Data of a [KindTable] is itself an encoded table.
type Value struct {
	Kind byte
	Data []byte
}

// Int returns the value of an integer of any width.
func (v Value) Int() (int64, bool) {
	switch v.Kind {
	case KindInt8:
		return int64(int8(v.Data[0])), true
	case KindUint8:
		return int64(v.Data[0]), true
	case KindInt16:
		return int64(int16(be.Uint16(v.Data))), true
	case KindUint16:
		return int64(be.Uint16(v.Data)), true
	case KindInt32:
		return int64(int32(be.Uint32(v.Data))), true
	case KindUint32:
		return int64(be.Uint32(v.Data)), true
	case KindInt64, kindSpecInt64:
		return int64(be.Uint64(v.Data)), true
	}
	return 0, false
}

// Float returns the value of a floating-point number of either width.
func (v Value) Float() (float64, bool) {
	switch v.Kind {
	case KindFloat32:
		return float64(math.Float32frombits(be.Uint32(v.Data))), true
	case KindFloat64:
		return math.Float64frombits(be.Uint64(v.Data)), true
	}
	return 0, false
}

// Text returns a view of a string or a byte array.
func (v Value) Text() ([]byte, bool) {
	if v.Kind == KindString || v.Kind == KindBytes {
		return v.Data, true
	}
	return nil, false
}

// Items yields the elements of an array, and nothing for any other kind.
func (v Value) Items() iter.Seq[Value] {
	return func(yield func(Value) bool) {
		if v.Kind != KindArray {
			return
		}
		for rest := v.Data; len(rest) > 0; {
			item, n := cutValue(rest)
			if n == 0 || !yield(item) {
				return
			}
			rest = rest[n:]
		}
	}
}

// Any returns a copy of the value as the Go type of its kind. Times are in UTC.
func (v Value) Any() any {
	switch v.Kind {
	case KindString, KindArray, KindTable:
		return v.decode(string(v.Data))
	}
	return v.decode("")
}

// decode is Any given text, a copy of v.Data that all strings within v share.
func (v Value) decode(text string) any {
	switch v.Kind {
	case KindString:
		return text
	case KindBytes:
		return bytes.Clone(v.Data)
	case KindTable:
		return decodeTable(v.Data, text)
	case KindArray:
		return decodeArray(v, text)
	case KindBool:
		return v.Data[0] != 0
	case KindInt8:
		return int8(v.Data[0])
	case KindUint8:
		return v.Data[0]
	case KindInt16:
		return int16(be.Uint16(v.Data))
	case KindUint16:
		return be.Uint16(v.Data)
	case KindInt32:
		return int32(be.Uint32(v.Data))
	case KindUint32:
		return be.Uint32(v.Data)
	case KindInt64, kindSpecInt64:
		return int64(be.Uint64(v.Data))
	case KindFloat32:
		return math.Float32frombits(be.Uint32(v.Data))
	case KindFloat64:
		return math.Float64frombits(be.Uint64(v.Data))
	case KindDecimal:
		return Decimal{Scale: v.Data[0], Value: int32(be.Uint32(v.Data[1:]))}
	case KindTime:
		return time.Unix(int64(be.Uint64(v.Data)), 0).UTC()
	}
	return nil
}
