package main

import (
	"fmt"
	"strconv"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/warren/warren"
)

// crowd is how many goroutines change the topology at once, so that they share the waits for the disk.
const crowd = 64

// share runs f(0) to f(n-1) in a crowd.
func (t *trial) share(n int, f func(i int)) {
	t.parallel(min(crowd, n), func(i int) {
		for ; i < n; i += crowd {
			f(i)
		}
	})
}

// manyQueues measures queues a second that are declared, bound, given a message, drained and deleted.
// They all exist at once.
func (o ours) manyQueues(n int) measure {
	return func(t *trial) float64 {
		v, queues := o.start(t), make([]*warren.Queue, t.scaled(n))
		x := must(v.Exchange("amq.direct"))
		return float64(len(queues)) / t.timed(func() {
			t.share(len(queues), func(i int) {
				name := strconv.Itoa(i)
				queues[i] = must(v.DeclareQueue(t.ctx, name, o.queue))
				check(x.Bind(t.ctx, queues[i], warren.Binding{Key: name}))
				check(x.Publish(t.ctx, warren.Message{RoutingKey: name, Body: []byte(name)}))
			})
			t.share(len(queues), func(i int) {
				d := must(queues[i].Get(t.ctx))
				expect("body", string(d.Body), queues[i].Name())
				check(d.Ack())
				expect("messages left", must(queues[i].Delete(t.ctx)), 0)
			})
		})
	}
}

// A site is where things come and go: among many bound queues, and one with as many consumers.
type site struct {
	*trial
	ours
	vhost    *warren.Vhost
	exchange *warren.Exchange
	busy     *warren.Queue
}

func (o ours) churn(standing, n int, cycle func(s *site, name string)) measure {
	return func(t *trial) float64 {
		s := &site{trial: t, ours: o, vhost: o.start(t)}
		s.exchange, s.busy = must(s.vhost.Exchange("amq.topic")), must(s.vhost.DeclareQueue(t.ctx, "busy", o.queue))
		t.share(t.scaled(standing), func(i int) {
			q := must(s.vhost.DeclareQueue(t.ctx, fmt.Sprint("standing.", i), o.queue))
			check(s.exchange.Bind(t.ctx, q, warren.Binding{Key: q.Name()}))
			must(s.busy.Consume(t.ctx, warren.ConsumerConfig{}))
		})
		return t.cycles(n, func(_ int, name string) { cycle(s, name) })
	}
}

// cycles returns how often a second a crowd runs f.
func (t *trial) cycles(n int, f func(member int, name string)) float64 {
	n = t.scaled(n)
	return float64(n) / t.timed(func() { t.share(n, func(i int) { f(i%crowd, "c"+strconv.Itoa(i)) }) })
}

func churnQueue(s *site, name string) {
	must(must(s.vhost.DeclareQueue(s.ctx, name, s.queue)).Delete(s.ctx))
}

func churnConsumer(s *site, _ string) {
	check(must(s.busy.Consume(s.ctx, warren.ConsumerConfig{})).Close())
}

func churnBinding(s *site, name string) {
	check(s.exchange.Bind(s.ctx, s.busy, warren.Binding{Key: name + ".#"}))
	check(s.exchange.Unbind(s.ctx, s.busy, warren.Binding{Key: name + ".#"}))
}

// churn spares JetStream the standing crowd.
func (j jetStream) churn(durable bool, cycle func(*trial, jetstream.JetStream, jetstream.StreamConfig)) measure {
	return func(t *trial) float64 {
		js, cfg := j.start(t)(), j.stream(durable)
		cfg.Name = "busy"
		must(js.CreateStream(t.ctx, cfg))
		return t.cycles(100, func(_ int, name string) {
			cfg := cfg
			cfg.Name = name
			cycle(t, js, cfg)
		})
	}
}

func churnStream(t *trial, js jetstream.JetStream, cfg jetstream.StreamConfig) {
	must(js.CreateStream(t.ctx, cfg))
	check(js.DeleteStream(t.ctx, cfg.Name))
}

func churnJetStreamConsumer(t *trial, js jetstream.JetStream, cfg jetstream.StreamConfig) {
	must(js.CreateConsumer(t.ctx, "busy", jetstream.ConsumerConfig{Name: cfg.Name, MemoryStorage: true}))
	check(js.DeleteConsumer(t.ctx, "busy", cfg.Name))
}
