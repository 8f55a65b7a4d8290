package amqpserver_test

import (
	"testing"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/warren/warren"
)

func TestStreamArgumentsBecomeSettings(t *testing.T) {
	bubble(t, func(t *testing.T, r *rig) {
		conn, ch := r.channel()
		defer conn.Close()
		_, err := ch.QueueDeclare("s", true, false, false, false, amqp.Table{
			"x-queue-type": "stream", "x-max-age": "90m", "x-max-length-bytes": 5000, "x-message-deduplication": true,
		})
		require.NoError(t, err)
		s, err := r.Broker.DefaultVhost().Stream("s")
		require.NoError(t, err)
		assert.Equal(t, 90*time.Minute, s.Config().MaxAge)
		assert.EqualValues(t, 5000, s.Config().MaxBytes)
		for _, id := range []string{"a", "b", "a"} {
			require.NoError(t, ch.Publish("", "s", false, false, amqp.Publishing{Headers: amqp.Table{"x-deduplication-header": id}}))
		}
		q, err := ch.QueueDeclarePassive("s", true, false, false, false, nil)
		require.NoError(t, err)
		assert.Equal(t, 2, q.Messages)
		_, err = ch.QueueDelete("s", false, true, false)
		assert.ErrorContains(t, err, "not empty")
	})
}

func TestStreamConsumerIsCanceledWhenOvertaken(t *testing.T) {
	bubble(t, func(t *testing.T, r *rig) {
		s, err := r.Broker.DefaultVhost().DeclareStream(t.Context(), "s", warren.StreamConfig{MaxAge: time.Minute})
		require.NoError(t, err)
		require.NoError(t, s.PublishBatch(t.Context(), make([]warren.Message, 2)))
		conn, ch := r.channel()
		defer conn.Close()
		canceled := ch.NotifyCancel(make(chan string, 1))
		require.NoError(t, ch.Qos(1, 0, false))
		deliveries, err := ch.Consume("s", "c", false, false, false, false, amqp.Table{"x-stream-offset": "first"})
		require.NoError(t, err)
		d := <-deliveries
		time.Sleep(2 * time.Minute)
		require.NoError(t, d.Ack(false))
		assert.Equal(t, "c", <-canceled)
	})
}

func TestStreamPartitionsOverAMQP(t *testing.T) {
	bubble(t, func(t *testing.T, r *rig) {
		s, err := r.Broker.DefaultVhost().DeclareStream(t.Context(), "s", warren.StreamConfig{Partitions: 4, MaxAge: 48 * time.Hour})
		require.NoError(t, err)
		conn, ch := r.channel()
		defer conn.Close()
		_, err = ch.QueueDeclare("s", true, false, false, false, amqp.Table{"x-queue-type": "stream", "x-stream-partitions": 4, "x-max-age": "2D"})
		require.NoError(t, err)
		for _, body := range []string{"a", "b"} {
			require.NoError(t, ch.Publish("", "s", false, false, amqp.Publishing{Body: []byte(body), Headers: amqp.Table{"x-ordering-key": "k"}}))
		}
		partition := int64(s.PartitionOf("k"))
		require.NoError(t, ch.Qos(10, 0, false))
		deliveries, err := ch.Consume("s", "", false, false, false, false, amqp.Table{"x-stream-offset": 1, "x-stream-partition": partition})
		require.NoError(t, err)
		d := <-deliveries
		assert.Equal(t, "b", string(d.Body))
		assert.Equal(t, amqp.Table{"x-ordering-key": "k", "x-stream-offset": int64(1), "x-stream-partition": partition}, d.Headers)

		for complaint, args := range map[string]amqp.Table{
			"needs x-stream-partition": {"x-stream-offset": 1},
			"value_too_large":          {"x-stream-partition": 4},
			"'x-stream-offset'":        {"x-stream-offset": "soon"},
		} {
			ch, err := conn.Channel()
			require.NoError(t, err)
			require.NoError(t, ch.Qos(10, 0, false))
			_, err = ch.Consume("s", "", false, false, false, false, args)
			assert.ErrorContains(t, err, complaint)
		}
	})
}
