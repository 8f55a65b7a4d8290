package main

import (
	"fmt"
	"slices"

	"github.com/warren/warren"
)

// A feature is a shape at its usual size.
type feature struct {
	name string
	shape
}

const million = 1_000_000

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
	{"TTL", shape{count: million, size: 16, backlog: true, path: expired}},
	{"delay", shape{count: million, size: 16, backlog: true, path: delayed}},
	{"retry", shape{count: million, size: 16, backlog: true, path: retried}},
	{"prefetch 1", shape{count: 5000, size: 16, prefetch: 1}},
	{"Get", shape{count: 5000, size: 16, backlog: true, path: pulled}},
	{"transactions, 16 at once", shape{count: 2000, size: 16, workers: 16, path: transacted}},
	{"10 requeues each", shape{count: 2000, size: 16, path: requeued}},
	{"dead-lettering", shape{count: 10_000, size: 16, path: rejected}},
	{"consumers on one queue", shape{count: 50_000, size: 16, consumers: 10_000}},
}

// A survey runs every feature in one kind of queue. Each should beat its peer, and keep its rate at ten times the size.
type survey struct {
	suite   string
	open    system
	durable bool
	lacks   func(shape) bool
	peer    func(shape) []peer
	// To save time, the numbers of messages are divided by shorter, and of queues that come and go by fewer.
	// With tenth, a million waiting, 10,000 consumers and 100,000 queues are the larger size, not the usual one.
	shorter, fewer int
	tenth          bool
	cluster        bool // of the Go API, where a transaction keeps to one queue
}

func init() {
	survey{suite: "wide-memory"}.inGo(ours{}, jetStream{}, "JetStream")
	const onFile = "JetStream on file, no sync"
	survey{suite: "wide-durable", durable: true, tenth: true}.inGo(ours{home: onDisk}, jetStream{}, onFile)
	survey{suite: "wide-quorum", durable: true, tenth: true, cluster: true, shorter: 4, fewer: 20}.
		inGo(ours{home: inCluster}, jetStream{replicas: 3}, "JetStream, 3 replicas, no sync")
	survey{
		suite: "wide-stream", durable: true, tenth: true, lacks: notForStreams,
		open: ours{home: onDisk, stream: true}.open, peer: jetStream{}.features(onFile),
	}.addFeatures()

	overAMQP("wide-amqp-memory", amqpBroker{home: inMemory, queueType: "classic"}, false)
	overAMQP("wide-amqp-durable", amqpBroker{home: onDisk, queueType: "classic"}, true)
	overAMQP("wide-amqp-quorum", amqpBroker{home: inCluster, queueType: "quorum"}, true)
	overAMQP("wide-amqp-stream", amqpBroker{home: onDisk, queueType: "stream"}, true)
}

func notForStreams(s shape) bool { return s.priorities > 0 || s.path != straight }

func (v survey) add(name string, m measure, peers ...peer) {
	register(v.suite, row{name: name, ours: m, peers: peers, ratio: 1, once: true, grow: true})
}

func (v survey) large(n int) int {
	if v.tenth {
		return n / 10
	}
	return n
}

func (v survey) addFeatures() {
	for _, f := range features {
		if v.lacks != nil && v.lacks(f.shape) {
			continue
		}
		f.pipelined, f.durable, f.consumers = true, v.durable, v.large(f.consumers)
		if v.cluster && f.path == transacted {
			f.path = resent
		}
		if v.cluster && (f.prefetch == 1 || f.path == pulled) { // each message waits for a majority
			f.count /= 5
		}
		if f.count == million {
			f.count = v.large(million)
		}
		if f.size < 64<<10 { // fewer large ones would only measure the first touch of memory
			f.count /= max(v.shorter, 1)
		}
		switch {
		case f.consumers > 0:
			f.name = fmt.Sprintf("%d %s", f.consumers, f.name)
		case f.backlog:
			f.name = fmt.Sprintf("%s, %d waiting", f.name, f.count)
		}
		v.add(f.name, flow(v.open, f.shape), v.peer(f.shape)...)
	}
}

func (v survey) inGo(o ours, j jetStream, name string) {
	v.open, v.peer = o.open, j.features(name)
	v.addFeatures()
	queues, cycles := v.large(100_000)/max(v.fewer, 1), 2000/max(v.fewer, 1)
	standing := cycles / 2
	v.add(fmt.Sprint(queues, " queues"), o.manyQueues(queues))
	v.add("churn of queues", o.churn(standing, cycles, churnQueue), peer{name, j.churn(v.durable, churnStream)})
	v.add("churn of consumers", o.churn(standing, 10*cycles, churnConsumer), peer{name, j.churn(v.durable, churnJetStreamConsumer)})
	v.add("churn of bindings", o.churn(standing, cycles, churnBinding))
}

// features makes a peer for those that JetStream has. It gets fewer messages, which does it no harm.
func (j jetStream) features(name string) func(shape) []peer {
	return func(s shape) []peer {
		if s.kind > warren.Topic || s.priorities > 0 || !slices.Contains([]path{straight, pulled, requeued, retried}, s.path) {
			return nil
		}
		s.count = min(s.count, 20_000)
		return []peer{{name, flow(j.open, s)}}
	}
}
