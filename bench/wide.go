package main

import (
	"fmt"
	"slices"
	"strconv"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/warren/warren"
)

// A feature is a shape at its usual size.
type feature struct {
	name string
	shape
}

var features = []feature{
	{"bodies of 0 B", shape{count: 100_000}},
	{"bodies of 1 KiB", shape{count: 20_000, size: 1 << 10}},
	{"bodies of 64 KiB", shape{count: 500, size: 64 << 10}},
	{"bodies of 8 MiB", shape{count: 4, size: 8 << 20}},
	{"20 headers", shape{count: 10_000, size: 16, headers: 20}},
	{"direct exchange, 100 queues", shape{count: 50_000, size: 16, queues: 100}},
	{"topic exchange, 100 queues", shape{count: 50_000, size: 16, queues: 100, kind: warren.Topic}},
	{"headers exchange, 100 queues", shape{count: 30_000, size: 16, queues: 100, kind: warren.Headers}},
	{"hash exchange", shape{count: 50_000, size: 16, kind: warren.ConsistentHash}},
	{"fanout exchange, 10 queues", shape{count: 10_000, size: 16, queues: 10, fanout: true}},
	{"10 priorities", shape{count: 50_000, size: 16, priorities: 10, backlog: true}},
	{"TTL, a million waiting", shape{count: 1_000_000, size: 16, backlog: true, path: expired}},
	{"delay, a million waiting", shape{count: 1_000_000, size: 16, backlog: true, path: delayed}},
	{"retry, a million waiting", shape{count: 1_000_000, size: 16, backlog: true, path: retried}},
	{"prefetch 1", shape{count: 20_000, size: 16, prefetch: 1}},
	{"Get", shape{count: 20_000, size: 16, backlog: true, path: pulled}},
	{"transactions, 16 at once", shape{count: 4000, size: 16, workers: 16, path: transacted}},
	{"10 requeues each", shape{count: 4000, size: 16, path: requeued}},
	{"dead-lettering", shape{count: 20_000, size: 16, path: rejected}},
	{"10,000 consumers", shape{count: 50_000, size: 16, consumers: 10_000}},
}

// The wide suites run every feature in every kind of queue. Each should beat its peer, and
// keep its rate at ten times the size.
func init() {
	registerWide("wide-memory", ours{}, false)
	registerWide("wide-durable", ours{home: onDisk}, true)
}

func registerWide(suite string, o ours, durable bool) {
	add := func(name string, m measure, peers ...peer) {
		register(suite, row{name: name, ours: m, peers: peers, ratio: 1, once: true, grow: true})
	}
	name := "JetStream"
	if durable {
		name = "JetStream on file, no sync"
	}
	for _, f := range features {
		f.pipelined, f.durable = true, durable
		var peers []peer
		if f.kind <= warren.Topic && f.priorities == 0 && slices.Contains([]path{straight, pulled, requeued, retried}, f.path) {
			peers = []peer{{name, flow(jetStream{}.open, f.forPeer())}}
		}
		add(f.name, flow(o.open, f.shape), peers...)
	}
	add("100,000 queues", o.manyQueues)
	add("churn of queues", o.churn(churnQueue), peer{name, churnJetStream(durable, churnStream)})
	add("churn of consumers", o.churn(churnConsumer), peer{name, churnJetStream(durable, churnJetStreamConsumer)})
	add("churn of bindings", o.churn(churnBinding))
}

// forPeer shortens a run that would take a peer too long. A shorter backlog does it no harm.
func (s shape) forPeer() shape {
	if s.count = min(s.count, 20_000); s.path != straight || s.prefetch == 1 {
		s.count /= 4
	}
	return s
}

// crowd is how many goroutines change the topology at once, so that they share the waits for the disk.
const crowd = 64

// share runs f(0) to f(n-1) in a crowd.
func (t *trial) share(n int, f func(i int)) {
	t.parallel(crowd, func(i int) {
		for ; i < n; i += crowd {
			f(i)
		}
	})
}

// manyQueues measures queues a second that are declared, bound, given a message, drained and deleted.
// They all exist at once.
func (o ours) manyQueues(t *trial) float64 {
	v, queues := o.start(t), make([]*warren.Queue, t.scaled(100_000))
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

// A site is where things come and go: among a thousand bound queues, one of which has a thousand consumers.
type site struct {
	*trial
	ours
	vhost    *warren.Vhost
	exchange *warren.Exchange
	busy     *warren.Queue
}

func (o ours) churn(cycle func(s *site, name string)) measure {
	return func(t *trial) float64 {
		s := &site{trial: t, ours: o, vhost: o.start(t)}
		s.exchange, s.busy = must(s.vhost.Exchange("amq.topic")), must(s.vhost.DeclareQueue(t.ctx, "busy", o.queue))
		t.share(t.scaled(1000), func(i int) {
			q := must(s.vhost.DeclareQueue(t.ctx, fmt.Sprint("standing.", i), o.queue))
			check(s.exchange.Bind(t.ctx, q, warren.Binding{Key: q.Name()}))
			must(s.busy.Consume(t.ctx, warren.ConsumerConfig{}))
		})
		return t.cycles(5000, func(name string) { cycle(s, name) })
	}
}

// cycles returns how often a second a crowd runs f.
func (t *trial) cycles(n int, f func(name string)) float64 {
	n = t.scaled(n)
	return float64(n) / t.timed(func() { t.share(n, func(i int) { f("c" + strconv.Itoa(i)) }) })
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

// churnJetStream spares JetStream the standing crowd.
func churnJetStream(durable bool, cycle func(*trial, jetstream.JetStream, jetstream.StreamConfig)) measure {
	return func(t *trial) float64 {
		js, storage := jetStream{}.start(t)(), jetstream.MemoryStorage
		if durable {
			storage = jetstream.FileStorage
		}
		must(js.CreateStream(t.ctx, jetstream.StreamConfig{Name: "busy", Storage: storage}))
		return t.cycles(200, func(name string) { cycle(t, js, jetstream.StreamConfig{Name: name, Storage: storage}) })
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
