package amqpserver_test

import (
	"io"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/warren/warren/internal/field"
	"github.com/warren/warren/internal/wire"
)

// survive sends input, and requires well-formed answers, a server that goes on serving, and
// nothing left held. synctest adds that no goroutine is left.
func survive(t *testing.T, loggedIn bool, input []byte) {
	bubble(t, func(t *testing.T, r *rig) {
		r.queue("q", "m1", "m2")
		p := r.connect()
		if loggedIn {
			p.logIn(0)
		}
		go func() {
			_, _ = p.Write(input)
			time.Sleep(2 * time.Minute)
			_ = p.Close()
		}()
		if answer, _ := p.reader.Peek(4); string(answer) == "AMQP" {
			_, _ = io.Copy(io.Discard, p.reader)
		}
		for {
			f, err := p.frame()
			if err != nil {
				require.NotErrorAs(t, err, new(*wire.Error))
				break
			}
			if fields := wire.Read(f.Payload); f.Type == wire.FrameMethod && fields.Method() == wire.ConnectionClose {
				require.NotEqual(t, wire.InternalError, wire.Code(fields.Uint16()), fields.Text())
			}
		}
		time.Sleep(3 * time.Minute)
		synctest.Wait()
		require.Empty(t, r.Connections())
		for _, q := range r.Broker.DefaultVhost().Queues() {
			stats := r.stats(q)
			require.Zero(t, stats.Unacked+stats.Consumers, q.Name())
			require.Empty(t, q.Config().Owner, q.Name())
		}
		r.open()
	})
}

// methods are well-formed, for channel 1.
func methods() [][]byte {
	table := func(t map[string]any) []byte { encoded, _ := field.AppendSorted(nil, t); return encoded }
	on := func(m wire.Method) wire.Builder { return m.Begin(nil, 1) }
	message := func(exchange, key string, p field.Properties) []byte {
		return wire.AppendContent(on(wire.BasicPublish).Uint16(0).Short(exchange).Short(key).Bit(true).End(), 1, p.Append(nil), []byte("body"), 8192)
	}
	list := [][]byte{
		openChannel(1), on(wire.ChannelClose).Uint16(200).Short("").Uint32(0).End(), on(wire.ChannelCloseOK).End(),
		slices.Concat(on(wire.ChannelCloseOK).End(), openChannel(1)),
		declare(1, "q", 1, nil), declare(1, "", 4|8, nil), declare(1, "mine", 4, nil),
		declare(1, "short", 0, table(map[string]any{"x-max-length": 1, "x-message-ttl": 10, "x-dead-letter-exchange": "x", "x-max-priority": 3})),
		declare(1, "quorum", 2, table(map[string]any{"x-queue-type": "quorum", "x-delivery-limit": 1})),
		declare(1, "stream", 2, table(map[string]any{"x-queue-type": "stream"})),
		on(wire.ExchangeDeclare).Uint16(0).Short("x").Short("x-delayed-message").Uint8(4).Long(table(map[string]any{"x-delayed-type": "topic"})).End(),
		on(wire.ExchangeDelete).Uint16(0).Short("x").Uint8(0).End(),
		on(wire.QueueBind).Uint16(0).Short("").Short("x").Short("#").Uint8(0).Long(nil).End(),
		on(wire.QueueUnbind).Uint16(0).Short("").Short("x").Short("#").Long(nil).End(),
		on(wire.ExchangeBind).Uint16(0).Short("x").Short("amq.headers").Short("").Uint8(0).Long(table(map[string]any{"x-match": "any", "a": 1})).End(),
		on(wire.QueuePurge).Uint16(0).Short("").Uint8(0).End(), on(wire.QueueDelete).Uint16(0).Short("").Uint8(0).End(),
		consume(1, "q", false), consume(1, "", false), consume(1, "", true), consume(1, "amq.rabbitmq.reply-to", true),
		on(wire.BasicConsume).Uint16(0).Short("").Short("").Uint8(8).Long(nil).End(), on(wire.BasicCancel).Short("c").Uint8(0).End(),
		on(wire.BasicGet).Uint16(0).Short("q").Uint8(0).End(), on(wire.BasicGet).Uint16(0).Short("").Uint8(0).End(),
		on(wire.BasicQos).Uint32(0).Uint16(1).Uint8(0).End(), on(wire.BasicQos).Uint32(0).Uint16(1).Uint8(1).End(),
		on(wire.BasicAck).Uint64(0).Uint8(1).End(), on(wire.BasicAck).Uint64(1).Uint8(0).End(), on(wire.BasicReject).Uint64(2).Uint8(0).End(),
		on(wire.BasicNack).Uint64(0).Uint8(3).End(), on(wire.BasicRecover).Uint8(1).End(),
		on(wire.ConfirmSelect).Uint8(0).End(), on(wire.TxSelect).End(), on(wire.TxCommit).End(), on(wire.TxRollback).End(),
		message("x", "k", field.Properties{Flags: field.HasHeaders, Headers: table(map[string]any{"x-delay": 5, "BCC": []any{"b"}, "x-ordering-key": "k"})}),
		message("", "q", field.Properties{Flags: field.HasReplyTo | field.HasExpiration, ReplyTo: []byte("amq.rabbitmq.reply-to"), Expiration: []byte("5")}),
	}
	for _, queue := range []string{"q", "short", "quorum", "stream"} {
		list = append(list, message("", queue, field.Properties{}))
	}
	return list
}

func FuzzHandshake(f *testing.F) {
	f.Add(slices.Concat([]byte(wire.ProtocolHeader), startOK("PLAIN", "\x00guest\x00guest"), tuneOK(9, 8192, 1),
		wire.ConnectionOpen.Begin(nil, 0).Short("/").Short("").Uint8(0).End(), openChannel(1)))
	f.Add(slices.Concat([]byte(wire.ProtocolHeader), startOK("AMQPLAIN", "\x05LOGINS\x00\x00\x00\x01a")))
	f.Fuzz(func(t *testing.T, input []byte) { survive(t, false, input) })
}

// FuzzFrames changes the bytes of frames.
func FuzzFrames(f *testing.F) {
	for _, frames := range methods() {
		f.Add(frames)
	}
	for _, in := range badInputs() {
		f.Add(slices.Concat(in.frames...))
	}
	f.Fuzz(func(t *testing.T, input []byte) { survive(t, true, input) })
}

// FuzzConversation changes the order of well-formed methods, one for each byte of the script.
func FuzzConversation(f *testing.F) {
	all := methods()
	f.Add([]byte{4, 26, 17, 38, 33, 27, 34, 22, 30, 35, 16})
	f.Add([]byte{10, 7, 12, 32, 36, 39, 39, 18, 30, 1, 0, 9, 25, 18, 41})
	f.Fuzz(func(t *testing.T, script []byte) {
		var input []byte
		for _, step := range script[:min(len(script), 200)] {
			input = append(input, all[int(step)%len(all)]...)
		}
		survive(t, true, input)
	})
}
