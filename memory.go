package warren

import (
	"context"
	"fmt"
	"math"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/warren/warren/internal/clock"
	"github.com/warren/warren/internal/machine"
)

const (
	// memoryPatience is how long a publisher waits at the limit while nothing is freed.
	memoryPatience = 30 * time.Second
	// leastReserve covers the part-filled blocks of two queues, for a handler that moves messages between them.
	leastReserve = 256 << 10
)

// memory counts what the hosts hold, and makes publishers wait.
type memory struct {
	limit   int64
	used    atomic.Int64
	waiters atomic.Int32
	// progress counts, while there are waiters, what renews their patience. Paging does not,
	// since it may only drop a block that a look at the queue has read back.
	progress atomic.Uint64

	mu    sync.Mutex
	freed chan struct{} // closed when used falls
}

// account brings a host's share up to date. Small changes wait, or every message would write to one counter.
func (b *Broker) account(h *host) {
	if h.fx.Resident < h.accounted && b.memory.waiters.Load() > 0 {
		b.memory.progress.Add(1)
	}
	b.recount(h)
}

// recount is account without the claim of progress.
func (b *Broker) recount(h *host) {
	m, change := &b.memory, h.fx.Resident-h.accounted
	slack := min(h.accounted/8, 32<<10)
	if -slack <= change && change <= slack && (change > 0 || m.waiters.Load() == 0) {
		return
	}
	h.accounted = h.fx.Resident
	used := m.used.Add(change)
	if b.disk.noteMemory(used); change < 0 && m.waiters.Load() > 0 {
		m.announce()
	}
}

// noteProgress wakes the waiters for what frees nothing yet: an acknowledgement, which must renew
// their patience since a backlog is freed in blocks, and a new consumer, which may make a host hungry.
func (m *memory) noteProgress(cmd *machine.Command) {
	if m.waiters.Load() > 0 && (cmd.Kind == machine.Subscribe ||
		slices.ContainsFunc(cmd.Settlements, func(s machine.Settlement) bool { return s.Outcome == machine.Ack })) {
		m.progress.Add(1)
		m.announce()
	}
}

func (m *memory) announce() {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.freed != nil {
		close(m.freed)
		m.freed = nil
	}
}

func (m *memory) nextFree() <-chan struct{} {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.freed == nil {
		m.freed = make(chan struct{})
	}
	return m.freed
}

// MemoryLimitReached reports whether publishers should wait. It is cheap enough to call for every message.
func (b *Broker) MemoryLimitReached() bool { return b.memory.used.Load() >= b.memory.limit }

// WaitForMemory returns once the broker is below its memory limit, or has closed, or ctx ends.
func (b *Broker) WaitForMemory(ctx context.Context) error {
	return b.waitForMemory(ctx, nil, func() bool { return !b.MemoryLimitReached() })
}

// waitForMemory tries fits whenever memory is freed. It sets patience, if there is one, afresh after progress or a new low.
func (b *Broker) waitForMemory(ctx context.Context, patience *clock.Timer, fits func() bool) error {
	m := &b.memory
	m.waiters.Add(1)
	defer m.waiters.Add(-1)
	low, seen := int64(math.MaxInt64), uint64(0)
	for {
		freed := m.nextFree()
		if fits() {
			return nil
		}
		used, progress := m.used.Load(), m.progress.Load()
		if b.disk.wake(); patience != nil && (used < low || progress != seen) {
			low, seen = min(low, used), progress
			b.clock.Set(patience, clock.Add(b.clock.Now(), memoryPatience))
		}
		if err := b.wait(ctx, freed); err != nil {
			return err
		}
	}
}

// awaitMemory returns when the commit's messages may be added.
func (c *commit) awaitMemory(ctx context.Context) error {
	if !c.broker.MemoryLimitReached() || len(c.items) == 0 {
		return nil
	}
	return c.awaitMemorySlowly(ctx)
}

func (c *commit) awaitMemorySlowly(parent context.Context) error {
	b := c.broker
	ctx, cancel := context.WithCancelCause(parent)
	defer cancel(nil)
	patience := &clock.Timer{Fire: func() { cancel(ErrMemoryLimit) }}
	defer b.clock.Set(patience, 0)
	// What a handler publishes, or a transaction with its acknowledgements, is part of draining.
	draining := ctx.Value(handlerKey{}) != nil || len(c.settles) > 0
	err := b.waitForMemory(ctx, patience, func() bool { return c.fits(draining) })
	if err != nil && parent.Err() == nil && ctx.Err() != nil {
		return fmt.Errorf("warren: %w: nothing was freed for %v at %d bytes", ErrMemoryLimit, memoryPatience, b.memory.limit)
	}
	return err
}

// fits applies the limit, with the exceptions that keep a pipeline from deadlocking
// on it: the reserve, for what drains; and no limit for an empty queue that has consumers.
func (c *commit) fits(draining bool) bool {
	m := &c.broker.memory
	used := m.used.Load()
	// The first half of the reserve is open to any publisher whose consumers keep up.
	over, half := used-m.limit, m.limit/8
	if over < 0 || draining && over-half < max(half, leastReserve) {
		return true
	}
	lenient := over < half
	var last *host
	for _, h := range c.targets {
		if h != last && !h.hungry(lenient) {
			return false
		}
		last = h
	}
	return true
}

// hungry reports whether the host has consumers and nothing for them. Unless lenient, they must hold nothing either.
func (h *host) hungry(lenient bool) bool {
	hungry := true // stays so if the host has ended, which the commit will find
	_ = h.read(func(m machine.Machine) error {
		s := m.Stats()
		hungry = s.Consumers > 0 && s.Ready.Count+s.Delayed.Count == 0 && (lenient || s.Unacked.Count == 0)
		return nil
	})
	return hungry
}
