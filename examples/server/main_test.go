package main

import (
	"bufio"
	"context"
	"io"
	"strings"
	"testing"

	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/require"
)

// start runs the server, and returns a channel to it and a function that shuts it down.
func start(t *testing.T, o options) (*amqp.Channel, func()) {
	ctx, cancel := context.WithCancel(t.Context())
	out, in := io.Pipe()
	done := make(chan error, 1)
	go func() {
		err := run(ctx, o, in)
		_ = in.CloseWithError(err)
		done <- err
	}()
	line, err := bufio.NewReader(out).ReadString('\n')
	require.NoError(t, err)
	go func() { _, _ = io.Copy(io.Discard, out) }()
	conn, err := amqp.Dial(strings.Fields(line)[1])
	require.NoError(t, err)
	ch, err := conn.Channel()
	require.NoError(t, err)
	return ch, func() {
		cancel()
		require.NoError(t, <-done)
	}
}

func TestFolderKeepsMessagesThroughARestart(t *testing.T) {
	o := options{amqp: "127.0.0.1:0", dir: t.TempDir()}
	ch, stop := start(t, o)
	_, err := ch.QueueDeclare("jobs", true, false, false, false, nil)
	require.NoError(t, err)
	require.NoError(t, ch.Confirm(false))
	confirm, err := ch.PublishWithDeferredConfirm("", "jobs", true, false, amqp.Publishing{DeliveryMode: amqp.Persistent, Body: []byte("job")})
	require.NoError(t, err)
	require.True(t, confirm.Wait())
	stop()

	ch, stop = start(t, o)
	defer stop()
	d, _, err := ch.Get("jobs", true)
	require.NoError(t, err)
	require.Equal(t, "job", string(d.Body))
}
