package crashtest

import (
	"context"
	"fmt"
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/warren/warren"
)

// A scene builds a vhost and takes it apart again, in stages that are each stored whole.
type scene struct {
	broker   *warren.Broker
	name     string
	vhost    *warren.Vhost
	queue    *warren.Queue
	exchange *warren.Exchange
}

// A view is all that can be seen of a scene.
type view struct {
	Vhost, Paused                                 bool
	Queues, Exchanges, Bindings, Messages, Length int
}

var sceneBinding = warren.Binding{Key: "a.#", Arguments: map[string]any{"n": 1}}

var stages = []struct {
	play  func(context.Context, *scene) error
	after view
}{
	{}, // before it starts
	{func(ctx context.Context, s *scene) (err error) {
		s.vhost, err = s.broker.DeclareVhost(ctx, s.name)
		return err
	}, view{Vhost: true}},
	{func(ctx context.Context, s *scene) (err error) {
		s.queue, err = s.vhost.DeclareQueue(ctx, "q", warren.QueueConfig{MaxLength: 10})
		return err
	}, view{Vhost: true, Queues: 1, Length: 10}},
	{func(ctx context.Context, s *scene) (err error) {
		s.exchange, err = s.vhost.DeclareExchange(ctx, "x", warren.ExchangeConfig{Kind: warren.Topic, AutoDelete: true})
		return err
	}, view{Vhost: true, Queues: 1, Length: 10, Exchanges: 1}},
	{func(ctx context.Context, s *scene) error {
		return s.exchange.Bind(ctx, s.queue, sceneBinding)
	}, view{Vhost: true, Queues: 1, Length: 10, Exchanges: 1, Bindings: 1}},
	{func(ctx context.Context, s *scene) error {
		tx := s.vhost.Begin()
		for id := range uint64(3) {
			_ = tx.Publish(ctx, s.exchange, warren.Message{RoutingKey: "a.b", Body: body(id, 20_000)})
		}
		return tx.Commit(ctx)
	}, view{Vhost: true, Queues: 1, Length: 10, Exchanges: 1, Bindings: 1, Messages: 3}},
	{func(ctx context.Context, s *scene) error {
		_, err := s.vhost.EnsureQueue(ctx, "q", warren.QueueConfig{MaxLength: 20})
		return err
	}, view{Vhost: true, Queues: 1, Length: 20, Exchanges: 1, Bindings: 1, Messages: 3}},
	{func(ctx context.Context, s *scene) error {
		return s.queue.Pause(ctx)
	}, view{Vhost: true, Queues: 1, Length: 20, Exchanges: 1, Bindings: 1, Messages: 3, Paused: true}},
	{func(ctx context.Context, s *scene) error {
		_, err := s.queue.Purge(ctx)
		return err
	}, view{Vhost: true, Queues: 1, Length: 20, Exchanges: 1, Bindings: 1, Paused: true}},
	{func(ctx context.Context, s *scene) error {
		return s.exchange.Unbind(ctx, s.queue, sceneBinding) // which deletes the exchange
	}, view{Vhost: true, Queues: 1, Length: 20, Paused: true}},
	{func(ctx context.Context, s *scene) error {
		_, err := s.queue.Delete(ctx)
		return err
	}, view{Vhost: true}},
	{func(ctx context.Context, s *scene) error { return s.vhost.Delete(ctx) }, view{}},
}

const stageBits = 4

func sceneName(id uint64) string { return fmt.Sprint("scene-", id) }

// playScene leaves some scenes standing.
func (l *load) playScene(ctx context.Context, random *rand.Rand) error {
	id := l.lastID.Add(1)
	s := &scene{broker: l.broker, name: sceneName(id)}
	for stage := range uint64(min(1+random.IntN(3*len(stages)), len(stages)-1)) {
		l.note(event{begun, id<<stageBits | (stage + 1)})
		if err := stages[stage+1].play(ctx, s); err != nil {
			return err
		}
		l.note(event{ended, id<<stageBits | (stage + 1)})
	}
	return nil
}

func look(t testing.TB, b *warren.Broker, id uint64) view {
	v, err := b.Vhost(sceneName(id))
	if err != nil {
		require.ErrorIs(t, err, warren.ErrNotFound)
		return view{}
	}
	found := view{Vhost: true, Queues: len(v.Queues())}
	if x, err := v.Exchange("x"); err == nil {
		found.Exchanges, found.Bindings = 1, len(x.Bindings())
	}
	if q, err := v.Queue("q"); err == nil {
		s := stats(t, q)
		found.Messages, found.Paused, found.Length = s.Ready, s.Paused, q.Config().MaxLength
	}
	return found
}
