package amqpserver_test

import (
	"bytes"
	"context"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"net"
	"net/http/httptest"
	"path/filepath"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/warren/warren"
	"github.com/warren/warren/amqpserver"
	"github.com/warren/warren/internal/memnet"
	"github.com/warren/warren/internal/wire"
)

func closeOf(notify func(chan *amqp.Error) chan *amqp.Error) <-chan *amqp.Error {
	return notify(make(chan *amqp.Error, 1))
}

func roundTrip(t *testing.T, conn *amqp.Connection) {
	t.Helper()
	ch, err := conn.Channel()
	require.NoError(t, err)
	q, err := ch.QueueDeclare("", false, false, true, false, nil)
	require.NoError(t, err)
	large := make([]byte, 1<<20)
	require.NoError(t, ch.Publish("", q.Name, false, false, amqp.Publishing{Body: large}))
	d, _, err := ch.Get(q.Name, true)
	require.NoError(t, err)
	require.Len(t, d.Body, len(large))
}

func TestTLS(t *testing.T) {
	certified := httptest.NewTLSServer(nil)
	certified.Close()
	roots := x509.NewCertPool()
	roots.AddCert(certified.Certificate())
	l, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	s := &amqpserver.Server{}
	serve(t, s, tls.NewListener(l, &tls.Config{Certificates: certified.TLS.Certificates}))

	conn, err := amqp.DialTLS("amqps://guest:guest@"+l.Addr().String(), &tls.Config{RootCAs: roots})
	require.NoError(t, err)
	closed := closeOf(conn.NotifyClose)
	roundTrip(t, conn)
	assert.True(t, s.Connections()[0].TLS)
	require.NoError(t, s.Shutdown(t.Context()))
	assert.Equal(t, amqp.ConnectionForced, (<-closed).Code)
}

func TestStalledTLSHandshakeEnds(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := &rig{&amqpserver.Server{}, t, memnet.Listen()}
		serve(t, r.Server, tls.NewListener(r.net, &tls.Config{}))
		p, began := r.connect(), time.Now()
		p.send([]byte("\x16\x03\x01\x01\x00half a hello"))
		p.hungUp()
		assert.Equal(t, 10*time.Second, time.Since(began))
	})
}

func TestUnixSocket(t *testing.T) {
	l, err := net.Listen("unix", filepath.Join(t.TempDir(), "s"))
	if err != nil {
		t.Skip("no Unix sockets here:", err)
	}
	s := &amqpserver.Server{}
	serve(t, s, l)
	for range 2 {
		conn, err := amqp.DialConfig(guestURL, amqp.Config{Dial: func(_, _ string) (net.Conn, error) { return net.Dial("unix", l.Addr().String()) }})
		require.NoError(t, err)
		roundTrip(t, conn)
	}
	assert.NotEqual(t, s.Connections()[0].Name, s.Connections()[1].Name)
}

func TestServerNamesRabbitMQAndWarren(t *testing.T) {
	bubble(t, func(t *testing.T, r *rig) {
		conn, _ := r.channel()
		assert.Equal(t, "RabbitMQ", conn.Properties["product"])
		assert.Equal(t, "4.2.5", conn.Properties["version"])
		assert.Contains(t, conn.Properties["platform"], "warren")
		assert.Contains(t, conn.Properties["information"], "warren")
	})
}

func TestShutdownConfirmsAndRequeues(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, &amqpserver.Server{Broker: openBroker(t, t.TempDir(), warren.Config{})})
		q := r.queue("q", "held")
		conn, ch := r.channel()
		closed, confirms := closeOf(conn.NotifyClose), ch.NotifyPublish(make(chan amqp.Confirmation, 1000))
		_, _, err := ch.Get("q", false)
		require.NoError(t, err)
		require.NoError(t, ch.Confirm(false))
		for range cap(confirms) {
			require.NoError(t, ch.Publish("", "q", false, false, amqp.Publishing{DeliveryMode: amqp.Persistent}))
		}
		require.NoError(t, r.Shutdown(t.Context()))
		assert.Equal(t, "CONNECTION_FORCED - broker forced connection closure with reason 'shutdown'", (<-closed).Reason)
		assert.Equal(t, 1+len(confirms), r.stats(q).Ready, "all that was taken in is confirmed")
		assert.ErrorIs(t, r.Serve(memnet.Listen()), amqpserver.ErrServerClosed)
	})
}

func TestShutdownGivesUpWithItsContext(t *testing.T) {
	bubble(t, func(t *testing.T, r *rig) {
		p, began := r.open(), time.Now()
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		assert.ErrorIs(t, r.Shutdown(ctx), context.DeadlineExceeded)
		assert.Equal(t, time.Second, time.Since(began))
		p.closed(wire.ConnectionForced, "shutdown")
	})
}

func TestListAndCloseConnections(t *testing.T) {
	bubble(t, func(t *testing.T, r *rig) {
		r.connect() // one in its handshake is not listed
		conn, err := amqp.DialConfig(guestURL, amqp.Config{Dial: r.net.Dial, Properties: amqp.Table{"connection_name": "billing"}})
		require.NoError(t, err)
		closed := closeOf(conn.NotifyClose)
		roundTrip(t, conn)
		synctest.Wait()
		list := r.Connections()
		require.Len(t, list, 1)
		c := list[0]
		assert.Equal(t, []any{"guest", "/", 1, "billing"}, []any{c.User, c.Vhost, c.Channels, c.ClientProperties["connection_name"]})
		assert.Greater(t, min(c.BytesReceived, c.BytesSent), int64(1<<20))

		assert.False(t, r.CloseConnection("another", "why"))
		assert.True(t, r.CloseConnection(c.Name, "maintenance"))
		assert.Empty(t, r.Broker.DefaultVhost().Queues(), "its exclusive queue has gone")
		assert.Equal(t, "CONNECTION_FORCED - maintenance", (<-closed).Reason)
	})
}

func TestMaxConnections(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, &amqpserver.Server{MaxConnections: 1})
		first, _ := r.channel()
		_, err := r.dial(guestURL)
		require.Error(t, err)
		require.NoError(t, first.Close())
		r.channel()
	})
}

func TestDeletedVhostClosesItsConnections(t *testing.T) {
	bubble(t, func(t *testing.T, r *rig) {
		v, err := r.Broker.DeclareVhost(t.Context(), "v")
		require.NoError(t, err)
		conn, err := r.dial(guestURL + "v")
		require.NoError(t, err)
		closed := closeOf(conn.NotifyClose)
		require.NoError(t, v.Delete(t.Context()))
		assert.Equal(t, "CONNECTION_FORCED - vhost 'v' is deleted", (<-closed).Reason)
	})
}

func TestClosedBrokerClosesItsConsumers(t *testing.T) {
	bubble(t, func(t *testing.T, r *rig) {
		r.queue("q")
		p := r.open()
		p.call(wire.BasicConsumeOK, consume(1, "q", false))
		require.NoError(t, r.Broker.Close())
		p.closed(wire.ConnectionForced, "shutdown")
	})
}

func TestMemoryLimitBlocksPublishersOnly(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const total = 200
		r := newRig(t, &amqpserver.Server{Broker: newBroker(t, warren.Config{MemoryLimit: 1 << 20})})
		q := r.queue("q")
		publisher := r.connect()
		publisher.logIn(10)
		go func() {
			for range total {
				_, _ = publisher.Write(publish(1, "q", make([]byte, 32<<10)))
			}
		}()
		m, fields := publisher.next()
		require.Equal(t, wire.ConnectionBlocked, m)
		assert.Equal(t, "low on memory", fields.Text())
		time.Sleep(time.Hour) // no heartbeat or stall timeout counts meanwhile
		assert.Less(t, r.stats(q).Bytes, int64(3<<20/2))

		_, consumer := r.channel()
		deliveries, err := consumer.Consume("q", "", true, false, false, false, nil)
		require.NoError(t, err)
		for range total {
			require.Len(t, (<-deliveries).Body, 32<<10)
		}
		publisher.call(wire.ConnectionUnblocked)
	})
}

func TestBlockedClientThatDiesGivesBackWhatItHeld(t *testing.T) {
	bubble(t, func(t *testing.T, r *rig) {
		q, p := r.queue("q", "held"), r.open()
		p.call(wire.BasicConsumeOK, consume(1, "q", false))
		r.BlockPublishers("test")
		p.send(publish(1, "q", nil))
		synctest.Wait()
		require.True(t, r.Connections()[0].Blocked)
		require.NoError(t, p.Close())
		time.Sleep(time.Minute)
		assert.Equal(t, 1, r.stats(q).Ready)
	})
}

func TestConsumerTimeout(t *testing.T) {
	for want, args := range map[time.Duration]amqp.Table{30 * time.Minute: nil, 5 * time.Minute: {"x-consumer-timeout": 300_000}} {
		bubble(t, func(t *testing.T, r *rig) {
			_, ch := r.channel()
			closed := closeOf(ch.NotifyClose)
			_, err := ch.QueueDeclare("q", false, false, false, false, args)
			require.NoError(t, err)
			deliveries, err := ch.Consume("q", "", false, false, false, false, nil)
			require.NoError(t, err)
			for range 3 {
				require.NoError(t, ch.Publish("", "q", false, false, amqp.Publishing{}))
				require.NoError(t, ch.Publish("", "q", false, false, amqp.Publishing{}))
				<-deliveries
				d := <-deliveries
				time.Sleep(want - time.Minute)
				require.NoError(t, d.Ack(true))
			}
			began := time.Now()
			require.NoError(t, ch.Publish("", "q", false, false, amqp.Publishing{}))
			assert.Contains(t, (<-closed).Reason, "PRECONDITION_FAILED - delivery acknowledgement on channel 1 timed out")
			assert.WithinRange(t, time.Now(), began.Add(want), began.Add(want+time.Minute))
		})
	}
}

func TestBothSidesCloseAChannelAtOnce(t *testing.T) {
	bubble(t, func(_ *testing.T, r *rig) {
		p := r.open()
		closing := wire.ChannelClose.Begin(nil, 1).Uint16(200).Short("").Uint32(0).End()
		p.call(wire.ChannelClose, declare(1, "missing", 1, nil), publish(1, "ignored", []byte("x")), closing)
		p.call(wire.ChannelCloseOK)
		p.call(wire.ChannelOpenOK, wire.ChannelCloseOK.Begin(nil, 1).End(), openChannel(1))
	})
}

func TestMessagesOfChannelsMayInterleave(t *testing.T) {
	bubble(t, func(t *testing.T, r *rig) {
		q, p := r.queue("q"), r.open()
		p.call(wire.ChannelOpenOK, openChannel(2))
		for _, b := range slices.Concat(publishMethod(1, "q"), publishMethod(2, "q"), header(2, 2), header(1, 2),
			body(1, []byte("a")), body(2, []byte("x")), body(2, []byte("y")), body(1, []byte("b"))) {
			p.send([]byte{b})
			synctest.Wait()
		}
		got, err := q.Peek(t.Context(), 3)
		require.NoError(t, err)
		require.Len(t, got, 2)
		assert.Equal(t, "xy ab", string(got[0].Body)+" "+string(got[1].Body))
	})
}

func TestNoWaitMethodsTakeEffectInSilence(t *testing.T) {
	bubble(t, func(t *testing.T, r *rig) {
		q, doomed, p := r.queue("q", "purged"), r.queue("doomed"), r.open()
		on := func(m wire.Method, names ...string) wire.Builder {
			b := m.Begin(nil, 1).Uint16(0)
			for _, name := range names {
				b = b.Short(name)
			}
			return b
		}
		p.call(wire.BasicAck,
			on(wire.ExchangeDeclare, "x", "fanout").Uint8(16).Long(nil).End(),
			on(wire.ExchangeDeclare, "doomed", "fanout").Uint8(16).Long(nil).End(),
			on(wire.ExchangeDelete, "doomed").Uint8(2).End(),
			on(wire.ExchangeBind, "x", "amq.direct", "kept").Uint8(1).Long(nil).End(),
			on(wire.ExchangeBind, "x", "amq.direct", "doomed").Uint8(1).Long(nil).End(),
			on(wire.ExchangeUnbind, "x", "amq.direct", "doomed").Uint8(1).Long(nil).End(),
			on(wire.QueueBind, "q", "x", "").Uint8(1).Long(nil).End(),
			on(wire.QueuePurge, "q").Uint8(1).End(),
			on(wire.QueueDelete, "doomed").Uint8(4).End(),
			on(wire.BasicConsume, "q", "c").Uint8(8).Long(nil).End(),
			wire.BasicCancel.Begin(nil, 1).Short("c").Bit(true).End(),
			wire.ConfirmSelect.Begin(nil, 1).Bit(true).End(),
			on(wire.BasicPublish, "amq.direct", "doomed").Uint8(0).End(), header(1, 0),
			on(wire.BasicPublish, "amq.direct", "kept").Uint8(0).End(), header(1, 0))
		stats := r.stats(q)
		assert.Equal(t, []int{1, 0}, []int{stats.Ready, stats.Consumers})
		require.ErrorIs(t, second(doomed.Stats(t.Context())), warren.ErrNotFound)
		require.ErrorIs(t, second(r.Broker.DefaultVhost().Exchange("doomed")), warren.ErrNotFound)
	})
}

func TestLargeBodiesArriveWholeAmongSmallOnes(t *testing.T) {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	serve(t, &amqpserver.Server{}, l)
	for _, frame := range []int{8 << 10, 24 << 10, 128 << 10} {
		conn, err := amqp.DialConfig("amqp://guest:guest@"+l.Addr().String(), amqp.Config{FrameSize: frame})
		require.NoError(t, err)
		ch, err := conn.Channel()
		require.NoError(t, err)
		require.NoError(t, second(ch.QueueDeclare("q", true, false, false, false, nil)))
		var bodies [][]byte
		for _, size := range []int{1 << 20, 1, 24<<10 - 1, 24 << 10, frame - 8, 2, frame - 7, 2 * (frame - 8), 3<<20 + 5} {
			b := make([]byte, size)
			_, _ = rand.Read(b)
			bodies = append(bodies, b)
			require.NoError(t, ch.Publish("", "q", false, false, amqp.Publishing{Body: b}))
		}
		first, _, err := ch.Get("q", true)
		require.NoError(t, err)
		require.True(t, bytes.Equal(bodies[0], first.Body))
		deliveries, err := ch.Consume("q", "", true, false, false, false, nil)
		require.NoError(t, err)
		for _, want := range bodies[1:] {
			require.True(t, bytes.Equal(want, (<-deliveries).Body), "%d bytes in frames of %d", len(want), frame)
		}
		require.NoError(t, conn.Close())
	}
}
