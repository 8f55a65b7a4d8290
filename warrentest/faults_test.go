package warrentest_test

import (
	"testing"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/warren/warren"
	"github.com/warren/warren/warrentest"
)

func TestDropConnections(t *testing.T) {
	both(t, func(t *testing.T, s *warrentest.Server) {
		s.DeclareQueue("q", warrentest.Queue{})
		conn, ch := connect(t, s)
		closed := conn.NotifyClose(make(chan *amqp.Error, 1))
		send(t, ch, "q", "held", 0)
		_, _, err := ch.Get("q", false)
		require.NoError(t, err)
		s.DropConnections()
		assert.False(t, (<-closed).Server, "the server says nothing")
		assert.Empty(t, s.Connections())
		assert.True(t, s.WaitForMessages("q", 0)[0].Redelivered)
		connect(t, s)
	})
}

func TestRefuseLogins(t *testing.T) {
	both(t, func(t *testing.T, s *warrentest.Server) {
		s.RefuseLogins()
		_, err := dial(s)
		require.ErrorIs(t, err, amqp.ErrCredentials)
		s.AllowLogins()
		connect(t, s)
	})
}

func TestNackNext(t *testing.T) {
	both(t, func(t *testing.T, s *warrentest.Server) {
		s.DeclareQueue("q", warrentest.Queue{})
		_, ch := connect(t, s)
		require.NoError(t, ch.Confirm(false))
		confirms := ch.NotifyPublish(make(chan amqp.Confirmation, 4))
		send(t, ch, "q", "before", 0)
		s.NackNext(2)
		for _, body := range []string{"lost", "lost", "after"} {
			send(t, ch, "q", body, 0)
		}
		for _, want := range []bool{true, false, false, true} {
			assert.Equal(t, want, (<-confirms).Ack)
		}
		assert.Equal(t, []string{"before", "after"}, bodies(s.WaitForMessages("q", 2)))
		assert.Len(t, s.Published(""), 2)
	})
}

func TestBlockPublishers(t *testing.T) {
	both(t, func(t *testing.T, s *warrentest.Server) {
		s.DeclareQueue("q", warrentest.Queue{})
		conn, ch := connect(t, s)
		blocked := conn.NotifyBlocked(make(chan amqp.Blocking, 2))
		s.BlockPublishers()
		send(t, ch, "q", "waits", 0)
		assert.Equal(t, amqp.Blocking{Active: true, Reason: "low on memory"}, <-blocked)
		assert.Empty(t, s.WaitForMessages("q", 0))
		s.UnblockPublishers()
		assert.Len(t, s.WaitForMessages("q", 0), 1)
		assert.False(t, (<-blocked).Active)
	})
}

func TestRestartKeepsOnlyWhatIsDurable(t *testing.T) {
	both(t, func(t *testing.T, s *warrentest.Server) {
		s.DeclareQueue("durable", warrentest.Queue{Durable: true})
		s.DeclareQueue("quorum", warrentest.Queue{Durable: true, Arguments: amqp.Table{"x-queue-type": "quorum"}})
		s.Bind("durable", "amq.direct", "k", nil)
		url := s.URL()
		// The first restart is of a broker in memory, and the second of one on disk.
		for range 2 {
			s.DeclareQueue("transient", warrentest.Queue{})
			s.DeclareExchange("transient", warrentest.Exchange{})
			conn, ch := connect(t, s)
			closed := conn.NotifyClose(make(chan *amqp.Error, 1))
			for _, body := range []string{"acked", "held", "waiting"} {
				send(t, ch, "durable", body, amqp.Persistent)
			}
			send(t, ch, "durable", "transient", amqp.Transient)
			send(t, ch, "quorum", "transient", amqp.Transient)
			for _, ack := range []bool{true, false} {
				_, _, err := ch.Get("durable", ack)
				require.NoError(t, err)
			}

			s.Restart()
			assert.Equal(t, amqp.ConnectionForced, (<-closed).Code)
			assert.Equal(t, url, s.URL())
			s.Publish("amq.direct", warren.Message{RoutingKey: "k", Body: []byte("new")})
			kept := s.WaitForMessages("durable", 0)
			require.Equal(t, []string{"held", "waiting", "new"}, bodies(kept))
			assert.True(t, kept[0].Redelivered)
			assert.Equal(t, []string{"transient"}, bodies(s.WaitForMessages("quorum", 0)))
			v := s.Broker().DefaultVhost()
			assert.Len(t, v.Queues(), 2)
			_, err := v.Exchange("transient")
			assert.ErrorIs(t, err, warren.ErrNotFound)
			for _, q := range v.Queues() {
				_, err := q.Purge(t.Context())
				require.NoError(t, err)
			}
		}
	})
}

func TestRestartKeepsTheAdvancedTime(t *testing.T) {
	both(t, func(t *testing.T, s *warrentest.Server) {
		s.Advance(24 * time.Hour)
		s.DeclareQueue("work", warrentest.Queue{Durable: true, Arguments: amqp.Table{"x-expires": 3_600_000}})
		s.DeclareQueue("retry", retryQueue(60_000))
		s.Publish("", warren.Message{RoutingKey: "retry"})
		s.Advance(40 * time.Second)
		s.Restart()
		assert.Empty(t, s.WaitForMessages("work", 0))
		s.Advance(20 * time.Second)
		assert.Len(t, s.WaitForMessages("work", 0), 1)
	})
}

func TestStoppedServerHangsUp(t *testing.T) {
	both(t, func(t *testing.T, s *warrentest.Server) {
		s.Stop()
		_, err := dial(s)
		require.Error(t, err)
		s.Restart()
		connect(t, s)
		s.Stop()
	})
}
