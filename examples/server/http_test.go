package main

import (
	"bufio"
	"context"
	"io"
	"net/http"
	"strings"
	"testing"

	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/require"
)

func TestAdminShowsTheConnections(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	out, in := io.Pipe()
	go func() { _ = in.CloseWithError(run(ctx, options{amqp: "127.0.0.1:0", http: "127.0.0.1:0"}, in)) }()
	lines := bufio.NewScanner(out)
	address := func() string {
		require.True(t, lines.Scan(), lines.Err())
		return strings.Replace(strings.Fields(lines.Text())[1], "://", "://guest:guest@", 1)
	}
	conn, err := amqp.Dial(address())
	require.NoError(t, err)

	response, err := http.Get(address() + "api/connections")
	require.NoError(t, err)
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	require.NoError(t, err)
	require.Contains(t, string(body), conn.LocalAddr().String())

	cancel()
	_, err = io.Copy(io.Discard, out)
	require.NoError(t, err)
}
