package main

import (
	"bufio"
	"context"
	"io"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"testing"

	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/require"

	"github.com/warren/warren"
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

func TestDefinitions(t *testing.T) {
	o := options{amqp: "127.0.0.1:0", dir: t.TempDir(), definitions: filepath.Join(t.TempDir(), "definitions.json")}
	require.NoError(t, os.WriteFile(o.definitions, []byte(`{"queues": [{"name": "jobs"}]}`), 0o600))
	for range 2 {
		ch, stop := start(t, o)
		_, err := ch.QueueDeclarePassive("jobs", true, false, false, false, nil)
		require.NoError(t, err)
		stop()
	}

	require.NoError(t, os.WriteFile(o.definitions, []byte(`{"users": [{"name": "app", "password": "secret"}]}`), 0o600))
	broker, err := warren.New(warren.Config{})
	require.NoError(t, err)
	defer broker.Close()
	users, err := load(t.Context(), broker, o.definitions, slog.Default())
	require.NoError(t, err)
	require.Len(t, users.List(), 1)
	require.Equal(t, "app", users.List()[0].Name)

	require.NoError(t, os.WriteFile(o.definitions, []byte(`{"queues": [{"name": "jobs", "durable": false}]}`), 0o600))
	require.ErrorIs(t, run(t.Context(), o, io.Discard), warren.ErrMismatch)
}
