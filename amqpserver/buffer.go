package amqpserver

import (
	"math/bits"
	"sync"
)

type buffer struct{ b []byte }

func (buf *buffer) size() int {
	if buf == nil {
		return 0
	}
	return len(buf.b)
}

// A bufferPool lends buffers to busy connections, so that idle ones hold none. Pool n has those
// with room for at least 2^n bytes.
type bufferPool [26]sync.Pool

// get returns an empty buffer with room for size bytes.
func (p *bufferPool) get(size int) *buffer {
	class := bits.Len(uint(max(size, 512) - 1))
	if class >= len(p) {
		return &buffer{make([]byte, 0, size)}
	}
	if buf, ok := p[class].Get().(*buffer); ok {
		return buf
	}
	return &buffer{make([]byte, 0, 1<<class)}
}

func (p *bufferPool) put(buf *buffer) {
	if buf == nil {
		return
	}
	if class := bits.Len(uint(cap(buf.b))) - 1; class < len(p) {
		buf.b = buf.b[:0]
		p[class].Put(buf)
	}
}

// grow returns buf, which may be nil, or a larger copy of it, with room for n more bytes.
func (p *bufferPool) grow(buf *buffer, n int) *buffer {
	if buf == nil {
		return p.get(n)
	}
	if cap(buf.b)-len(buf.b) >= n {
		return buf
	}
	larger := p.get(len(buf.b) + n)
	larger.b = append(larger.b, buf.b...)
	p.put(buf)
	return larger
}
