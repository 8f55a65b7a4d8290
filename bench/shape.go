package main

import (
	"strconv"
	"time"

	"github.com/warren/warren"
)

// shape is a workload that both warren and its peers can run.
type shape struct {
	size      int  // of a body; under 8, messages are only counted
	count     int  // messages to publish, at scale 1; 0 publishes for the trial's length
	producers int  // goroutines; each goes round all the queues
	queues    int  // each with its own consumers
	fanout    bool // every queue gets every message
	batch     int  // messages published at a time; 0 is one, and waits for it if durable
	pipelined bool // one at a time, with up to inFlight unconfirmed
	durable   bool

	consumers int // of a queue, at scale 1
	workers   int // concurrent handlers of a consumer; 0 consumes by hand
	prefetch  int // 0 is the system's best

	kind       warren.ExchangeKind // unless it is a fan-out
	headers    int
	priorities int
	backlog    bool // all are published before any is consumed; needs a single producer
	path       path
}

// A path is what happens to a message before it is acknowledged.
type path int

const (
	straight   path = iota
	pulled          // with Get
	transacted      // it moves to a second queue in a transaction
	resent          // it moves to the back of its queue in a transaction, which a cluster can do too
	requeued        // requeues times
	rejected        // into a second queue
	expired         // into a second queue
	delayed
	retried // once, after a wait
)

const requeues = 10

// twoQueues reports whether messages end in a queue other than the one they were routed to.
func (p path) twoQueues() bool { return p == transacted || p == rejected || p == expired }

// pollEvery is the pause after finding a queue empty.
const pollEvery = time.Millisecond

func (s shape) exchangeKind() warren.ExchangeKind {
	if s.fanout {
		return warren.Fanout
	}
	return s.kind
}

// route returns the binding of a queue, and a message that matches it.
func (s shape) route(queue int) (warren.Binding, warren.Message) {
	i := strconv.Itoa(queue)
	b, m := warren.Binding{Key: "q." + i}, warren.Message{RoutingKey: "q." + i, Headers: s.newHeaders()}
	switch s.kind {
	case warren.Topic:
		b.Key, m.RoutingKey = b.Key+".*.#", m.RoutingKey+".eu.created"
	case warren.Headers:
		m.Headers = map[string]any{"type": "order", "customer": i}
		b = warren.Binding{Headers: m.Headers}
	case warren.ConsistentHash:
		b.Key = "10"
	default:
	}
	return b, m
}

func (s shape) priority(n int) uint8 { return uint8(n % max(s.priorities, 1)) }

func (s shape) newHeaders() map[string]any {
	if s.headers == 0 {
		return nil
	}
	headers := map[string]any{}
	for _, name := range numbered("header-", s.headers) {
		headers[name] = "value of " + name
	}
	return headers
}
