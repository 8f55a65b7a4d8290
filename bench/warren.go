package main

import (
	"context"

	"github.com/warren/warren"
)

// A home starts a broker that ends with the trial.
type home func(*trial) *warren.Broker

func inMemory(t *trial) *warren.Broker { return t.own(warren.New(warren.Config{})) }

func onDisk(t *trial) *warren.Broker {
	return t.own(warren.Open(t.ctx, t.tempDir(), warren.Config{}))
}

func (t *trial) own(b *warren.Broker, err error) *warren.Broker {
	check(err)
	t.cleanup(func() { _ = b.Close() })
	return b
}

// ours is a way to set warren up. The zero value is default queues in memory.
type ours struct {
	home  home
	queue warren.QueueConfig
}

func (o ours) start(t *trial) *warren.Vhost {
	if o.home == nil {
		return inMemory(t).DefaultVhost()
	}
	return o.home(t).DefaultVhost()
}

// open is a system. It publishes through a direct exchange, or for a fan-out a fanout one.
func (o ours) open(t *trial, s shape, got []tally) func() producer {
	v, keys := o.start(t), numbered("q.", s.queues)
	var cfg warren.ExchangeConfig
	if s.fanout {
		cfg.Kind = warren.Fanout
	}
	x := must(v.DeclareExchange(t.ctx, "x", cfg))
	for i, key := range keys {
		q := must(v.DeclareQueue(t.ctx, key, o.queue))
		check(x.Bind(t.ctx, q, warren.Binding{Key: key}))
		consume(t, q, s, &got[i])
	}
	return func() producer {
		if s.batch == 0 {
			return producer{publish: func(q int, bodies [][]byte) {
				check(x.Publish(t.ctx, warren.Message{RoutingKey: keys[q], Body: bodies[0]}))
			}}
		}
		batch := make([]warren.Message, s.batch)
		return producer{publish: func(q int, bodies [][]byte) {
			for i, body := range bodies {
				batch[i].RoutingKey, batch[i].Body = keys[q], body
			}
			check(x.PublishBatch(t.ctx, batch))
		}}
	}
}

// consume acknowledges the messages of q one by one, and notes them, until the trial ends.
func consume(t *trial, q *warren.Queue, s shape, got *tally) {
	if s.workers > 0 {
		t.background(func() {
			check(q.Work(t.ctx, warren.WorkConfig{Concurrency: s.workers, Prefetch: s.prefetch},
				func(_ context.Context, d *warren.Delivery) error {
					got.note(d.Body)
					return nil
				}))
		})
		return
	}
	c := must(q.Consume(t.ctx, warren.ConsumerConfig{Prefetch: s.prefetch}))
	t.background(func() {
		for {
			d := must(c.Next(t.ctx))
			check(d.Ack())
			got.note(d.Body)
		}
	})
}

// A publisher is a queue, a stream or an exchange.
type publisher interface {
	PublishAsync(context.Context, warren.Message) (warren.Confirm, error)
}

// fill publishes m n times, numbering its body, and waits until all are confirmed.
func fill(t *trial, to publisher, n int, m warren.Message) *tally {
	var sent tally
	p := pipeline{t: t}
	for id := range uint64(n) {
		sent.word.Add(stamp(m.Body, id))
		p.publish(to, &m)
	}
	p.flush()
	return &sent
}

// A pipeline publishes with up to inFlight messages unconfirmed.
type pipeline struct {
	t      *trial
	window []warren.Confirm
	next   int
}

func (p *pipeline) publish(to publisher, m *warren.Message) {
	if p.next == len(p.window) {
		p.window = append(p.window, warren.Confirm{})
	}
	check(p.window[p.next].Wait(p.t.ctx))
	p.window[p.next] = must(to.PublishAsync(p.t.ctx, *m))
	p.next = (p.next + 1) % inFlight
}

func (p *pipeline) flush() {
	for _, c := range p.window {
		check(c.Wait(p.t.ctx))
	}
}

// drain consumes and acknowledges what was sent, and fails if it finds anything else.
func drain(t *trial, q *warren.Queue, sent *tally) {
	c := must(q.Consume(t.ctx, warren.ConsumerConfig{}))
	defer c.Close()
	var got tally
	for range sent.count() {
		d := must(c.Next(t.ctx))
		check(d.Ack())
		got.note(d.Body)
	}
	got.mustEqual(sent)
}
