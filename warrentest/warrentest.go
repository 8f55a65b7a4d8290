// Package warrentest gives a test a private RabbitMQ stand-in in one line, for the test's own
// unchanged AMQP client:
//
//	s := warrentest.Start(t)
//	conn, err := amqp.Dial(s.URL())
//
// Helpers that fail call t.Fatal, so they belong on the test's goroutine. Each first lets the
// broker take in all that clients have sent, so none needs a sleep or a confirm before it.
// docs/testing.md is the guide.
package warrentest

import (
	"context"
	"net"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/warren/warren"
	"github.com/warren/warren/access"
	"github.com/warren/warren/amqpserver"
	"github.com/warren/warren/internal/memnet"
)

// A Server is a broker with an AMQP address. Its helpers for seeding and asserting are those of
// its default vhost.
type Server struct {
	*Vhost

	t        testing.TB
	settings settings
	door     *door
	dial     func(network, addr string) (net.Conn, error)

	mu       sync.Mutex
	broker   *warren.Broker
	amqp     *amqpserver.Server
	serving  sync.WaitGroup
	stopped  bool
	dir      string // has what is durable, once the server has been stopped
	advanced time.Duration

	faults  faults
	journal journal
}

// An Option changes how a server starts.
type Option func(*settings)

type settings struct {
	config  warren.Config
	users   *access.Users
	timeout time.Duration
	prepare []func(*Server) // run once, when the broker is there and before any client is
}

// WithConfig sets the broker's limits, logger and middleware.
func WithConfig(cfg warren.Config) Option { return func(s *settings) { s.config = cfg } }

// WithUsers says who may log in, in place of guest.
func WithUsers(users *access.Users) Option { return func(s *settings) { s.users = users } }

// WithTimeout sets how long assertions wait before they fail: five seconds by default.
func WithTimeout(d time.Duration) Option { return func(s *settings) { s.timeout = d } }

// Start runs an empty broker on a free loopback port until the test ends.
func Start(t testing.TB, options ...Option) *Server {
	t.Helper()
	l, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatalf("warrentest: %v", err)
	}
	return start(t, l, func(_, _ string) (net.Conn, error) { return net.Dial("tcp", l.Addr().String()) }, options)
}

// StartInMemory is Start without a socket. Clients connect with [Server.Dial], and work inside
// [testing/synctest]:
//
//	conn, err := amqp.DialConfig(s.URL(), amqp.Config{Dial: s.Dial})
func StartInMemory(t testing.TB, options ...Option) *Server {
	t.Helper()
	l := memnet.Listen()
	return start(t, l, l.Dial, options)
}

func start(t testing.TB, l net.Listener, dial func(_, _ string) (net.Conn, error), options []Option) *Server {
	t.Helper()
	s := &Server{t: t, door: openDoor(l), dial: dial, stopped: true, settings: settings{timeout: 5 * time.Second}}
	s.Vhost = &Vhost{s, "/"}
	t.Cleanup(s.close)
	for _, option := range options {
		option(&s.settings)
	}
	if s.settings.users == nil {
		s.settings.users = access.Guest()
	}
	s.run()
	for _, prepare := range s.settings.prepare {
		prepare(s)
	}
	return s
}

func (s *Server) check(err error) {
	if err != nil {
		s.t.Helper()
		s.t.Fatalf("warrentest: %v", err)
	}
}

// run starts a broker and its AMQP server.
func (s *Server) run() {
	s.t.Helper()
	s.mu.Lock()
	defer s.mu.Unlock()
	cfg := s.settings.config
	cfg.ClockOffset += s.advanced
	cfg.PublishMiddleware = append(slices.Clip(cfg.PublishMiddleware), s.journal.middleware)
	var b *warren.Broker
	var err error
	if s.dir == "" {
		b, err = warren.New(cfg)
	} else {
		b, err = warren.Open(context.Background(), s.dir, cfg)
	}
	s.check(err)
	server := &amqpserver.Server{Broker: b, Users: s.settings.users, Logger: cfg.Logger, OnLogin: s.faults.login, OnPublish: s.onPublish}
	if s.faults.blocked.Load() {
		server.Block(blockReason)
	}
	l := s.door.admit()
	s.broker, s.amqp, s.stopped = b, server, false
	s.serving.Go(func() { _ = server.Serve(l) })
}

func (s *Server) onPublish(vhost, exchange string, m warren.Message) error {
	err := s.faults.publish()
	if err == nil {
		s.journal.add(vhost, exchange, m)
	}
	return err
}

func (s *Server) close() {
	s.door.close()
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.stopped {
		return
	}
	s.stopped = true
	_ = s.amqp.Close() // only closing its listener could fail
	s.serving.Wait()
	if err := s.broker.Close(); err != nil {
		s.t.Errorf("warrentest: %v", err)
	}
}

// Addr returns the server's HOST:PORT.
func (s *Server) Addr() string { return s.door.listener.Addr().String() }

// Dial connects to the server, whatever its arguments. It fits amqp.Config.Dial.
func (s *Server) Dial(network, addr string) (net.Conn, error) { return s.dial(network, addr) }

// Broker returns the broker itself. After [Server.Restart] it is a new one.
func (s *Server) Broker() *warren.Broker {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.broker
}

// Users returns who may log in. Changes apply at once.
func (s *Server) Users() *access.Users { return s.settings.users }

// Connections lists the clients that are connected.
func (s *Server) Connections() []amqpserver.Connection { return s.settle().Connections() }

// Advance moves the broker's time forward. When it returns, what was due on the way has expired,
// been dead-lettered or come out of its delay. Heartbeats and the consumer timeout keep real time.
func (s *Server) Advance(d time.Duration) {
	s.t.Helper()
	if d < 0 {
		s.t.Fatalf("warrentest: cannot advance by %v", d)
	}
	s.settle()
	s.mu.Lock()
	b := s.broker
	s.advanced += d
	s.mu.Unlock()
	b.Advance(d)
}

// settle returns the AMQP server once it has dealt with all that clients have written.
func (s *Server) settle() *amqpserver.Server {
	s.mu.Lock()
	server := s.amqp
	s.mu.Unlock()
	s.door.settle(func(socket net.Conn) bool {
		return slices.ContainsFunc(server.Connections(), func(c amqpserver.Connection) bool {
			return c.Blocked && s.stillBlocked() && c.RemoteAddr.String() == socket.RemoteAddr().String()
		})
	})
	return server
}

func (s *Server) stillBlocked() bool {
	return s.faults.blocked.Load() || s.Broker().MemoryLimitReached()
}
