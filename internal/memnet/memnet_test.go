package memnet

import (
	"bytes"
	"io"
	"net"
	"os"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestConnection(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := Listen()
		accepted := make(chan net.Conn)
		go func() {
			c, _ := l.Accept()
			accepted <- c
		}()
		client, err := l.Dial("", "")
		require.NoError(t, err)
		server := <-accepted
		require.NoError(t, l.Close())
		_, err = l.Dial("", "")
		require.ErrorContains(t, err, "refused")

		require.NoError(t, client.SetDeadline(time.Now().Add(time.Second)))
		data := bytes.Repeat([]byte("abc"), capacity)
		n, err := client.Write(data)
		require.ErrorIs(t, err, os.ErrDeadlineExceeded)
		assert.Equal(t, capacity, n, "a write fills the buffer without a reader")
		_, err = client.Read(make([]byte, 1))
		require.ErrorIs(t, err, os.ErrDeadlineExceeded)

		require.NoError(t, client.SetDeadline(time.Time{}))
		go func() {
			_, _ = client.Write(data[n:])
			_ = client.Close()
		}()
		got, err := io.ReadAll(server)
		require.NoError(t, err)
		assert.Equal(t, data, got)
		_, err = server.Write(data)
		assert.ErrorIs(t, err, io.ErrClosedPipe)
	})
}
