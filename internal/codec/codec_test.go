package codec

import (
	"math"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

type sample struct {
	signed   int64
	unsigned uint64
	flag     bool
	raw      []byte
	names    []string
}

func (s *sample) code(c *Codec) {
	Int(c, &s.signed)
	Int(c, &s.unsigned)
	c.Bool(&s.flag)
	c.Bytes(&s.raw)
	c.Strings(&s.names)
}

func TestRoundTripAndTruncation(t *testing.T) {
	for _, want := range []sample{{}, {math.MinInt64, math.MaxUint64, true, []byte{0, 1}, []string{"", "\xff"}}} {
		var out Codec
		want.code(&out)
		var got sample
		in := Reader(out.Buf)
		got.code(in)
		require.NoError(t, in.Err)
		assert.Equal(t, want, got)
		assert.Empty(t, in.Buf)
		for n := range out.Buf {
			in = Reader(out.Buf[:n])
			got.code(in)
			assert.ErrorIs(t, in.Err, ErrMalformed)
		}
	}
}

func TestCountCannotExceedInput(t *testing.T) {
	for _, n := range []int{-1, 1 << 30} {
		var out Codec
		out.Len(n)
		var names []string
		in := Reader(out.Buf)
		in.Strings(&names)
		assert.ErrorIs(t, in.Err, ErrMalformed)
		assert.Empty(t, names)
	}
}
