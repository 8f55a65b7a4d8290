package main

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"net/url"
	"strconv"
	"sync"
	"time"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
)

// inFlight is how many publishes JetStream may leave unconfirmed.
const inFlight = 1000

func embedNATS(t *trial, opts *server.Options) *server.Server {
	opts.NoLog, opts.NoSigs = true, true
	// A server joins its cluster only once it listens for clients, though none comes that way.
	opts.DontListen, opts.Host, opts.Port = opts.Routes == nil, "127.0.0.1", server.RANDOM_PORT
	opts.MaxPending, opts.MaxPayload = 1<<30, 16<<20 // a consumer that lags is not cut off
	s := must(server.NewServer(opts))
	s.Start()
	t.cleanup(func() { s.Shutdown(); s.WaitForShutdown() })
	if !s.ReadyForConnections(time.Minute) {
		check(errors.New("the NATS server did not start"))
	}
	return s
}

// startNATS embeds a server and returns a maker of connections.
func startNATS(t *trial, opts *server.Options, shared bool) func() *nats.Conn {
	return connections(t, embedNATS(t, opts), shared)
}

// connections makes ones that use no socket. If shared, it makes only one, which saves the server some hand-overs.
func connections(t *trial, s *server.Server, shared bool) func() *nats.Conn {
	connect := func() *nats.Conn {
		nc := must(nats.Connect("", nats.InProcessServer(s),
			nats.ErrorHandler(func(_ *nats.Conn, _ *nats.Subscription, err error) { t.fail(err) })))
		t.cleanup(nc.Close)
		return nc
	}
	if shared {
		return sync.OnceValue(connect)
	}
	return connect
}

func numbered(prefix string, n int) []string {
	names := make([]string, n)
	for i := range names {
		names[i] = prefix + strconv.Itoa(i)
	}
	return names
}

// coreNATS keeps and acknowledges nothing. It runs shapes with one queue.
type coreNATS struct{ oneConn bool }

func (c coreNATS) open(t *trial, _ shape, got []tally) func() producer {
	connect := startNATS(t, &server.Options{}, c.oneConn)
	nc := connect()
	sub := must(nc.Subscribe("q", func(m *nats.Msg) { got[0].note(m.Data) }))
	check(sub.SetPendingLimits(-1, -1))
	check(nc.Flush())
	return func() producer {
		nc := connect()
		return producer{
			publish: func(_ int, bodies [][]byte) { check(nc.Publish("q", bodies[0])) },
			flush:   func() { check(nc.Flush()) },
		}
	}
}

// natsEcho shares one connection between caller and responder.
func natsEcho(t *trial) func([]byte) []byte {
	nc := startNATS(t, &server.Options{}, true)()
	must(nc.Subscribe("echo", func(m *nats.Msg) {
		if err := m.Respond(m.Data); err != nil {
			t.fail(err)
		}
	}))
	check(nc.Flush())
	return func(body []byte) []byte { return must(nc.Request("echo", body, time.Minute)).Data }
}

// jetStream is a way to set JetStream up.
type jetStream struct {
	syncAlways bool
	replicas   int // each on its own server, joined over loopback
	oneConn    bool
	oneStream  bool // the queues are filtered consumers of one stream, not a stream each
}

func (j jetStream) options(t *trial) *server.Options {
	return &server.Options{
		JetStream: true, StoreDir: t.tempDir(), SyncAlways: j.syncAlways,
		JetStreamMaxMemory: 8 << 30, JetStreamMaxStore: 64 << 30,
	}
}

// cluster returns the leader, once it can place a stream on every server.
func (j jetStream) cluster(t *trial) (leader *server.Server) {
	var routes []*url.URL
	var listeners []net.Listener
	for range j.replicas {
		l := must(net.Listen("tcp", "127.0.0.1:0")) // holds a port, since the server takes no listener
		listeners, routes = append(listeners, l), append(routes, &url.URL{Scheme: "nats", Host: l.Addr().String()})
	}
	var servers []*server.Server
	for i, l := range listeners {
		opts := j.options(t)
		opts.ServerName, opts.Routes = fmt.Sprint("n", i), routes
		opts.Cluster = server.ClusterOpts{Name: "bench", Host: "127.0.0.1", Port: must(strconv.Atoi(routes[i].Port()))}
		check(l.Close())
		servers = append(servers, embedNATS(t, opts))
	}
	t.await(j.replicas, func() int {
		for _, leader = range servers {
			if leader.JetStreamIsLeader() {
				return len(leader.JetStreamClusterPeers())
			}
		}
		return 0
	})
	return leader
}

func (j jetStream) stream(durable bool) jetstream.StreamConfig {
	cfg := jetstream.StreamConfig{Storage: jetstream.MemoryStorage, Replicas: j.replicas}
	if durable {
		cfg.Storage = jetstream.FileStorage
	}
	return cfg
}

func (j jetStream) start(t *trial) func() jetstream.JetStream {
	var connect func() *nats.Conn
	if j.replicas > 1 {
		connect = connections(t, j.cluster(t), j.oneConn)
	} else {
		connect = startNATS(t, j.options(t), j.oneConn)
	}
	return func() jetstream.JetStream {
		return must(jetstream.New(connect(), jetstream.WithPublishAsyncMaxPending(2*inFlight),
			jetstream.WithPublishAsyncErrHandler(func(_ jetstream.JetStream, _ *nats.Msg, err error) { t.fail(err) })))
	}
}

func (j jetStream) open(t *trial, s shape, got []tally) func() producer {
	connect := j.start(t)
	js, subjects := connect(), numbered("q.", s.queues)
	config := j.stream(s.durable)
	config.Retention = jetstream.WorkQueuePolicy
	if s.fanout { // stores each message once
		config.Retention = jetstream.InterestPolicy
	}
	create := func(q int, subject string) jetstream.Stream {
		config := config
		config.Name, config.Subjects = fmt.Sprint("s", q), []string{subject}
		return must(js.CreateStream(t.ctx, config))
	}
	var shared jetstream.Stream
	if j.oneStream {
		shared = create(0, "q.*")
	} else if s.fanout {
		shared = create(0, subjects[0])
	}
	listeners := make([]func(), len(subjects))
	t.share(len(subjects), func(q int) {
		stream, consumer := shared, jetstream.ConsumerConfig{
			Durable: fmt.Sprint("c", q), MaxAckPending: cmp.Or(s.prefetch*s.consumers, -1), AckWait: patience, MaxWaiting: 512 + 2*s.consumers,
		}
		if j.oneStream {
			consumer.FilterSubject = subjects[q]
		}
		if stream == nil {
			stream = create(q, subjects[q])
		}
		c := must(stream.CreateConsumer(t.ctx, consumer))
		listeners[q] = func() { listen(t, c, s, &got[q]) }
	})
	listenAll := func() {
		for _, start := range listeners {
			start()
		}
	}
	if !s.backlog {
		listenAll()
	}
	return func() producer {
		js := connect()
		if s.durable && s.batch == 0 && !s.pipelined {
			return producer{publish: func(q int, bodies [][]byte) { must(js.Publish(t.ctx, subjects[q], bodies[0])) }}
		}
		p := pipelined(t, js, subjects, s)
		if s.backlog {
			p.afterFlush(listenAll)
		}
		return p
	}
}

// listen takes the messages of c along the shape's path.
func listen(t *trial, c jetstream.Consumer, s shape, got *tally) {
	settle := func(m jetstream.Msg) error {
		switch {
		case s.path == requeued && must(m.Metadata()).NumDelivered <= requeues:
			return m.Nak()
		case s.path == retried && must(m.Metadata()).NumDelivered == 1:
			return m.NakWithDelay(time.Millisecond)
		}
		defer got.note(m.Data())
		return m.Ack()
	}
	if s.path == pulled {
		t.background(func() {
			for t.ctx.Err() == nil {
				if m, ok := <-must(c.FetchNoWait(1)).Messages(); ok {
					check(settle(m))
				} else {
					time.Sleep(pollEvery)
				}
			}
		})
		return
	}
	n := max(s.workers, 1) * s.consumers
	for range n {
		t.cleanup(must(c.Consume(func(m jetstream.Msg) {
			t.guard(func() { check(settle(m)) })
		}, jetstream.PullMaxMessages(max(10_000/s.queues/n, 500)))).Stop)
	}
}

// pipelined publishes with up to inFlight messages unconfirmed.
func pipelined(t *trial, js jetstream.JetStream, subjects []string, s shape) producer {
	var header nats.Header
	for name, value := range s.newHeaders() {
		if header == nil {
			header = nats.Header{}
		}
		header.Set(name, fmt.Sprint(value))
	}
	var window [inFlight]jetstream.PubAckFuture
	next := 0
	settle := func(f jetstream.PubAckFuture) {
		if f == nil {
			return
		}
		select {
		case <-f.Ok():
		case <-t.ctx.Done(): // the error handler has failed the trial
			check(t.ctx.Err())
		}
	}
	return producer{
		publish: func(q int, bodies [][]byte) {
			for _, body := range bodies {
				settle(window[next])
				// The client copies the body now, and reads it again only to retry.
				window[next] = must(js.PublishMsgAsync(&nats.Msg{Subject: subjects[q], Header: header, Data: body}, jetstream.WithRetryAttempts(0)))
				next = (next + 1) % inFlight
			}
		},
		flush: func() {
			for _, f := range window {
				settle(f)
			}
		},
	}
}

// peers returns JetStream on a shape in two set-ups, as neither always wins.
func (j jetStream) peers(name string, s shape) []peer {
	other := j
	if s.queues > 1 && !s.fanout {
		other.oneStream = true
		return []peer{{name + ", a stream each", flow(j.open, s)}, {name + ", one stream", flow(other.open, s)}}
	}
	other.oneConn = true
	return []peer{{name, flow(j.open, s)}, {name + ", one connection", flow(other.open, s)}}
}

func coreNATSPeers(s shape) []peer {
	return []peer{{"core NATS", flow(coreNATS{}.open, s)}, {"core NATS, one connection", flow(coreNATS{oneConn: true}.open, s)}}
}
