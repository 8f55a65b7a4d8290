//go:build unix

package main

import (
	"syscall"
	"testing"

	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/require"
)

func TestThawedNodeRoutesByPresentBindings(t *testing.T) {
	t.Parallel()
	nodes := startProcesses(t, "a", "b", "c")
	awake, frozen := nodes["a"].channel(t), nodes["c"].channel(t)
	require.NoError(t, frozen.Confirm(false))
	publish := func() *amqp.DeferredConfirmation {
		confirm, err := frozen.PublishWithDeferredConfirm("amq.fanout", "", false, false, amqp.Publishing{})
		require.NoError(t, err)
		return confirm
	}
	require.True(t, publish().Wait())
	require.NoError(t, nodes["c"].Process.Signal(syscall.SIGSTOP))
	_, err := awake.QueueDeclare("late", true, false, false, false, nil)
	require.NoError(t, err)
	require.NoError(t, awake.QueueBind("late", "", "amq.fanout", false, nil))

	confirm := publish()
	require.NoError(t, nodes["c"].Process.Signal(syscall.SIGCONT))
	require.True(t, confirm.Wait())
	_, found, err := awake.Get("late", true)
	require.NoError(t, err)
	require.True(t, found)
}
