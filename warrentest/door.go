package warrentest

import (
	"maps"
	"net"
	"slices"
	"sync"
	"time"
)

// A door keeps one address for a succession of servers, so that no parallel test can take the
// port in between. While there is no server it hangs up on callers.
type door struct {
	listener  net.Listener
	accepting sync.WaitGroup

	mu      sync.Mutex
	current *entrance
	sockets map[*socket]struct{}
}

// An entrance is one server's [net.Listener].
type entrance struct {
	addr    net.Addr
	callers chan net.Conn
	closed  chan struct{}
	once    sync.Once
}

func (e *entrance) Addr() net.Addr { return e.addr }

func (e *entrance) Accept() (net.Conn, error) {
	select {
	case c := <-e.callers:
		return c, nil
	case <-e.closed:
		return nil, net.ErrClosed
	}
}

func (e *entrance) Close() error {
	e.once.Do(func() { close(e.closed) })
	return nil
}

// A watched connection tells whether its reader is waiting with nothing left to read.
type watched interface {
	net.Conn
	Idle() bool
}

type socket struct {
	watched
	door *door
}

func (s *socket) Close() error {
	s.door.mu.Lock()
	delete(s.door.sockets, s)
	s.door.mu.Unlock()
	return s.watched.Close()
}

func openDoor(l net.Listener) *door {
	d := &door{listener: l, sockets: map[*socket]struct{}{}}
	d.accepting.Go(func() {
		for {
			c, err := l.Accept()
			if err != nil {
				return
			}
			d.pass(c)
		}
	})
	return d
}

func (d *door) pass(c net.Conn) {
	w, ok := c.(watched)
	if !ok {
		w = watch(c)
	}
	s := &socket{w, d}
	d.mu.Lock()
	e := d.current
	d.sockets[s] = struct{}{}
	d.mu.Unlock()
	if e != nil {
		select {
		case e.callers <- s:
			return
		case <-e.closed:
		}
	}
	_ = s.Close()
}

// admit returns the listener for the next server.
func (d *door) admit() net.Listener {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.current = &entrance{addr: d.listener.Addr(), callers: make(chan net.Conn), closed: make(chan struct{})}
	return d.current
}

func (d *door) close() {
	_ = d.listener.Close()
	d.accepting.Wait()
}

// settle waits until each connection has been seen idle, closed or blocked. It gives up after a
// while on those of clients that never pause.
func (d *door) settle(blocked func(net.Conn) bool) {
	d.mu.Lock()
	busy := slices.Collect(maps.Keys(d.sockets))
	d.mu.Unlock()
	for deadline := time.Now().Add(2 * time.Second); time.Now().Before(deadline); time.Sleep(50 * time.Microsecond) {
		busy = slices.DeleteFunc(busy, func(s *socket) bool {
			d.mu.Lock()
			_, open := d.sockets[s]
			d.mu.Unlock()
			return !open || s.Idle() || blocked(s)
		})
		if len(busy) == 0 {
			return
		}
	}
}
