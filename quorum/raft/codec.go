package raft

import (
	"encoding/binary"
	"errors"
)

var errMalformed = errors.New("malformed data")

func appendUints(b []byte, values ...uint64) []byte {
	for _, v := range values {
		b = binary.AppendUvarint(b, v)
	}
	return b
}

func appendList(b []byte, values []uint64) []byte {
	return appendUints(appendUints(b, uint64(len(values))), values...)
}

func appendBytes[T string | []byte](b []byte, v T) []byte {
	return append(binary.AppendUvarint(b, uint64(len(v))), v...)
}

func appendStrings(b []byte, values []string) []byte {
	b = appendUints(b, uint64(len(values)))
	for _, v := range values {
		b = appendBytes(b, v)
	}
	return b
}

func bit(v bool) uint64 {
	if v {
		return 1
	}
	return 0
}

// decoder reads what the append functions wrote. After the first fault it returns
// zero values, so callers check once, at the end. Slices alias the input.
type decoder struct {
	b   []byte
	bad bool
}

func (d *decoder) fail() { d.b, d.bad = nil, true }

func (d *decoder) uint() uint64 {
	v, n := binary.Uvarint(d.b)
	if n <= 0 {
		d.fail()
		return 0
	}
	d.b = d.b[n:]
	return v
}

func (d *decoder) bool() bool { return d.uint() != 0 }

func (d *decoder) take(n uint64) []byte {
	if n > uint64(len(d.b)) {
		d.fail()
		return nil
	}
	v := d.b[:n:n]
	d.b = d.b[n:]
	return v
}

func (d *decoder) bytes() []byte  { return d.take(d.uint()) }
func (d *decoder) string() string { return string(d.bytes()) }
func (d *decoder) rest() []byte   { return d.take(uint64(len(d.b))) }

// count reads the length of a list, each item of which takes at least a byte.
func (d *decoder) count() int {
	n := d.uint()
	if n > uint64(len(d.b)) {
		d.fail()
		return 0
	}
	return int(n)
}

func (d *decoder) list() []uint64    { return decodeList(d, (*decoder).uint) }
func (d *decoder) strings() []string { return decodeList(d, (*decoder).string) }

// decodeList grows its result as items arrive, so that a false count costs nothing.
func decodeList[T any](d *decoder, item func(*decoder) T) []T {
	var items []T
	for n := d.count(); n > 0 && !d.bad; n-- {
		items = append(items, item(d))
	}
	return items
}

// end reports whether the input was well formed and has all been read.
func (d *decoder) end() error {
	if d.bad || len(d.b) > 0 {
		return errMalformed
	}
	return nil
}
