package warren

import (
	"sync"
	"time"

	"github.com/warren/warren/internal/clock"
	"github.com/warren/warren/internal/machine"
)

const suspectPoll = 5 * time.Millisecond

// suspects are the messages that were with user code during two crashes. Each queue
// delivers its own one at a time. Here the queues take turns, so that the next crash
// is not blamed on a slow job in another.
type suspects struct {
	mu      sync.Mutex
	out     *Consumer // has the turn; nil if none does
	tag     uint64
	until   int64
	waiting map[*Consumer]struct{}
	timer   clock.Timer
}

// holdBackSuspect takes a suspect off the end of the buffer, where a machine puts
// it, unless it is its turn. The consumer is woken when that may have come.
func (c *Consumer) holdBackSuspect() {
	last := len(c.buffer) - 1
	if last >= 0 && c.buffer[last].Suspect && !c.host.vhost.broker.suspects.admit(c, &c.buffer[last]) {
		c.buffer = c.buffer[:last]
	}
}

func (s *suspects) admit(c *Consumer, d *machine.Delivery) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.out != nil {
		s.waiting[c] = struct{}{}
		return false
	}
	clk := c.host.vhost.broker.clock
	s.out, s.tag, s.waiting = c, d.Tag, map[*Consumer]struct{}{}
	s.until = clock.Add(clk.Now(), machine.Patience(d.Attempts))
	if s.timer.Fire == nil {
		s.timer.Fire = s.review
	}
	clk.Set(&s.timer, clock.Add(clk.Now(), suspectPoll))
	return true
}

// review polls, which spares every settlement a check for something so rare.
func (s *suspects) review() {
	s.mu.Lock()
	defer s.mu.Unlock()
	c, held := s.out, false
	_ = c.host.read(func(m machine.Machine) error { // fails if the queue has gone, and the suspect with it
		held = m.Holds(c.id, s.tag)
		return nil
	})
	if clk := c.host.vhost.broker.clock; held && clk.Now() < s.until {
		clk.Set(&s.timer, clock.Add(clk.Now(), suspectPoll))
		return
	}
	for waiter := range s.waiting {
		waiter.wake()
	}
	s.out, s.waiting = nil, nil
}
