// Package memnet is a network in memory whose connections are buffered like sockets. It waits only
// in ways that testing/synctest recognises.
package memnet

import (
	"bytes"
	"errors"
	"io"
	"net"
	"os"
	"sync"
	"sync/atomic"
	"time"
)

// capacity is how much a connection holds in each direction before Write waits.
const capacity = 256 << 10

var errRefused = errors.New("connection refused")

// Listener is a [net.Listener] whose connections come from its Dial method. Their addresses are
// loopback ones.
type Listener struct {
	pending chan net.Conn
	closed  chan struct{}
	once    sync.Once
	dialed  atomic.Int64
}

// Listen returns a new Listener.
func Listen() *Listener {
	return &Listener{pending: make(chan net.Conn), closed: make(chan struct{})}
}

func loopback(port int) net.Addr { return &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1), Port: port} }

// Addr returns a nominal address.
func (l *Listener) Addr() net.Addr { return loopback(5672) }

// Accept waits for the next Dial.
func (l *Listener) Accept() (net.Conn, error) {
	select {
	case c := <-l.pending:
		return c, nil
	case <-l.closed:
		return nil, net.ErrClosed
	}
}

// Close refuses further connections and leaves the open ones alone.
func (l *Listener) Close() error {
	l.once.Do(func() { close(l.closed) })
	return nil
}

// Dial connects to the listener, whatever the arguments. It waits for Accept.
func (l *Listener) Dial(_, _ string) (net.Conn, error) {
	up, down := newPipe(), newPipe()
	from := loopback(10000 + int(l.dialed.Add(1)))
	select {
	case l.pending <- &conn{in: up, out: down, local: l.Addr(), remote: from}:
		return &conn{in: down, out: up, local: from, remote: l.Addr()}, nil
	case <-l.closed:
		return nil, &net.OpError{Op: "dial", Net: "memory", Err: errRefused}
	}
}

// A pipe is one direction of a connection.
type pipe struct {
	mu             sync.Mutex
	changed        sync.Cond
	data           bytes.Buffer
	reader, writer end
	starved        bool // a Read is waiting
}

type end struct {
	closed   bool
	deadline time.Time
	timer    *time.Timer
}

func newPipe() *pipe {
	p := new(pipe)
	p.changed.L = &p.mu
	return p
}

func (e *end) err() error {
	switch {
	case e.closed:
		return net.ErrClosed
	case !e.deadline.IsZero() && !time.Now().Before(e.deadline):
		return os.ErrDeadlineExceeded
	}
	return nil
}

// update changes one end, and wakes whoever waits now and at its deadline.
func (p *pipe) update(e *end, closed bool, deadline time.Time) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if e.timer != nil {
		e.timer.Stop()
	}
	*e = end{closed: e.closed || closed, deadline: deadline}
	if !e.closed && !deadline.IsZero() {
		e.timer = time.AfterFunc(time.Until(deadline), func() {
			p.mu.Lock()
			defer p.mu.Unlock()
			p.changed.Broadcast()
		})
	}
	p.changed.Broadcast()
}

type conn struct {
	in, out       *pipe
	local, remote net.Addr
}

func (c *conn) Read(b []byte) (int, error) {
	p := c.in
	p.mu.Lock()
	defer p.mu.Unlock()
	for {
		switch err := p.reader.err(); {
		case err != nil:
			return 0, err
		case p.data.Len() > 0:
			p.changed.Broadcast()
			return p.data.Read(b)
		case p.writer.closed:
			return 0, io.EOF
		}
		p.starved = true
		p.changed.Wait()
		p.starved = false
	}
}

// Idle reports whether Read is waiting, with all that was written to it read.
func (c *conn) Idle() bool {
	c.in.mu.Lock()
	defer c.in.mu.Unlock()
	return c.in.starved && c.in.data.Len() == 0 && !c.in.writer.closed
}

func (c *conn) Write(b []byte) (n int, _ error) {
	p := c.out
	p.mu.Lock()
	defer p.mu.Unlock()
	for {
		if err := p.writer.err(); err != nil {
			return n, err
		} else if p.reader.closed {
			return n, io.ErrClosedPipe
		}
		if part := min(len(b)-n, capacity-p.data.Len()); part > 0 {
			p.data.Write(b[n : n+part])
			n += part
			p.changed.Broadcast()
		}
		if n == len(b) {
			return n, nil
		}
		p.changed.Wait()
	}
}

func (c *conn) Close() error {
	c.in.update(&c.in.reader, true, time.Time{})
	c.out.update(&c.out.writer, true, time.Time{})
	return nil
}

func (c *conn) SetDeadline(t time.Time) error {
	return errors.Join(c.SetReadDeadline(t), c.SetWriteDeadline(t))
}

func (c *conn) SetReadDeadline(t time.Time) error {
	c.in.update(&c.in.reader, false, t)
	return nil
}

func (c *conn) SetWriteDeadline(t time.Time) error {
	c.out.update(&c.out.writer, false, t)
	return nil
}

func (c *conn) LocalAddr() net.Addr  { return c.local }
func (c *conn) RemoteAddr() net.Addr { return c.remote }
