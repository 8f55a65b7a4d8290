// Package queue is the state machine of a queue: order, priorities, prefetch,
// requeueing, expiry, limits and attempts, the same in memory, on disk and replicated.
package queue

import (
	"time"

	"github.com/warren/warren/internal/backlog"
	"github.com/warren/warren/internal/clock"
	"github.com/warren/warren/internal/dedup"
	"github.com/warren/warren/internal/machine"
)

type entry = backlog.Entry

// A Queue is a machine.Machine.
type Queue struct {
	fx      *machine.Effects
	cfg     machine.Config
	now     int64
	backlog backlog.Backlog

	ready
	consumers
	dying   dying
	keys    keys
	seen    dedup.Window
	crash   isolation
	unacked backlog.Tally
	totals  machine.Totals

	lastUsed int64
	paused   bool
}

// New returns an empty queue that reports to fx.
func New(cfg machine.Config, fx *machine.Effects, disk backlog.Disk) *Queue {
	q := &Queue{fx: fx, cfg: cfg}
	q.backlog.Init(&fx.Ledger, disk)
	return q
}

// Admit implements machine.Machine.
func (q *Queue) Admit(now int64, m *machine.Message, ahead backlog.Tally) machine.Verdict {
	if q.cfg.MaxLength == machine.Never && q.cfg.MaxBytes == machine.Never {
		return machine.Accept
	}
	if !q.cfg.AdmitOneOver {
		ahead.Count, ahead.Bytes = ahead.Count+1, ahead.Bytes+int64(m.Size)
	}
	load := sum(q.waiting(), ahead)
	if q.dying.stalled {
		load = sum(load, q.dead())
	} else if q.cfg.Overflow == machine.DropOldest {
		return machine.Accept
	}
	switch {
	case !q.over(load) || q.duplicate(now, m):
		return machine.Accept
	case q.cfg.Overflow == machine.Block && !q.over(ahead):
		return machine.Wait
	}
	return machine.Full
}

func sum(a, b backlog.Tally) backlog.Tally {
	return backlog.Tally{Count: a.Count + b.Count, Bytes: a.Bytes + b.Bytes}
}

// waiting is what the limits apply to.
func (q *Queue) waiting() backlog.Tally { return sum(q.readyTally(), q.backlog.Delayed) }

func (q *Queue) over(t backlog.Tally) bool {
	return q.cfg.MaxLength != machine.Never && t.Count > q.cfg.MaxLength ||
		q.cfg.MaxBytes != machine.Never && t.Bytes > q.cfg.MaxBytes
}

// Enqueue implements machine.Machine.
func (q *Queue) Enqueue(now int64, m *machine.Message) {
	q.now = max(q.now, now)
	if len(m.DedupID) > 0 && q.cfg.DedupWindow > 0 && !q.remember(m) {
		q.totals.Duplicates++
		return
	}
	q.totals.Published++
	var e entry
	q.fill(&e, m)
	switch {
	case e.Due != 0 && !m.Keyed:
		q.backlog.PushDelayed(&e)
		q.wakeBy(e.Due)
	case q.readyTally().Count == 0 && e.Due == 0 && q.open() && (!m.Keyed || q.keys.claim(&e)):
		// Straight to a consumer, which is the one way to deliver a message with a TTL of zero.
		q.backlog.PushLoose(&e)
		q.assign(q.rotation.next(), &e)
		return
	default:
		q.backlog.Push(q.level(e.Priority).lane, &e)
		q.wakeBy(e.Expires)
	}
	if q.open() || e.Expires == q.now || q.cfg.Overflow == machine.DropOldest && q.over(q.waiting()) {
		q.run()
	}
}

func (q *Queue) fill(e *entry, m *machine.Message) {
	e.Data, e.Size, e.Seq, e.Time = m.Data, m.Size, q.backlog.NextSeq(), q.now
	if m.Transient {
		e.Flags |= backlog.Transient
	}
	switch {
	case m.Keyed: // a priority could overtake an earlier message of its key
		e.Flags |= backlog.Keyed
	case !q.cfg.TwoPriorities:
		e.Priority = min(m.Priority, q.cfg.MaxPriority)
	case m.Priority > 4:
		e.Priority = 1
	}
	if m.Attempts > 0 && q.cfg.CarryAttempts {
		e.Attempts, e.Flags = m.Attempts, e.Flags|backlog.Redelivered
	}
	if m.Delay > 0 {
		e.Due = clock.Add(q.now, m.Delay)
	}
	// Never is the largest duration once unsigned.
	if ttl := time.Duration(min(uint64(m.TTL), uint64(q.cfg.TTL))); ttl != machine.Never {
		e.Expires = clock.Add(max(q.now, e.Due), ttl)
	}
}

// Refuse implements machine.Machine.
func (q *Queue) Refuse(now int64, m *machine.Message) {
	q.now = max(q.now, now)
	q.totals.Refused++
	if q.cfg.Overflow == machine.RefuseAndDeadLetter && q.keeps(machine.Overflowed) && !q.dying.stalled {
		var e entry
		q.fill(&e, m)
		e.Reason = machine.Overflowed
		q.bury(0, &e)
	}
}

func (q *Queue) duplicate(now int64, m *machine.Message) bool {
	return len(m.DedupID) > 0 && q.cfg.DedupWindow > 0 &&
		q.seen.Has(dedup.KeyOf(m.DedupID), max(q.now, now)-int64(q.cfg.DedupWindow))
}

// remember reports whether m is new to the deduplication window.
func (q *Queue) remember(m *machine.Message) bool {
	key := dedup.KeyOf(m.DedupID)
	if q.seen.Has(key, q.now-int64(q.cfg.DedupWindow)) {
		return false
	}
	before := q.seen.Weight()
	if mark := q.seen.Add(key, q.now); !m.Transient {
		q.backlog.Note(backlog.Note{Kind: noteMarks, Data: mark})
	}
	q.fx.Resident += q.seen.Weight() - before
	q.forget()
	return true
}

func (q *Queue) forget() {
	before := q.seen.Weight()
	q.seen.Trim(q.now-int64(q.cfg.DedupWindow), q.cfg.DedupLimit)
	q.fx.Resident += q.seen.Weight() - before
	if oldest := q.seen.Oldest(); oldest != 0 {
		// Only memory depends on this tick, so it can be late and rare.
		q.wakeBy(clock.Add(clock.Add(oldest, q.cfg.DedupWindow), time.Second))
	}
}

// Apply implements machine.Machine.
func (q *Queue) Apply(c *machine.Command) (r machine.Result) {
	q.now = max(q.now, c.Now)
	switch c.Kind {
	case machine.Tick:
		q.tick()
	case machine.Configure:
		q.cfg, q.lastUsed = *c.Config, q.now
		q.tick()
	case machine.Touch:
		q.touch()
	case machine.Pause, machine.Resume:
		q.setPaused(c.Kind == machine.Pause)
	case machine.Purge:
		r.Count = q.purge()
	case machine.Delete:
		return q.checkDelete(c)
	case machine.DeadDone:
		q.deadDone(c.Settlements)
	case machine.DeadStalled:
		q.dying.stalled = len(q.dying.entries) > 0
	case machine.Subscribe:
		r.Err = q.subscribe(c.Consumer, c.Spec)
	default:
		r = q.applyToConsumer(c)
	}
	q.run()
	return r
}

func (q *Queue) checkDelete(c *machine.Command) machine.Result {
	waiting := int(q.waiting().Count)
	switch {
	case c.IfUnused && q.subscribed > 0:
		return machine.Result{Err: machine.ErrInUse}
	case c.IfEmpty && (waiting > 0 || q.dying.stalled || !q.cfg.EmptyWhenUnacked && q.unacked.Count > 0):
		return machine.Result{Err: machine.ErrNotEmpty}
	}
	return machine.Result{Count: waiting}
}

func (q *Queue) setPaused(paused bool) {
	if q.paused == paused {
		return
	}
	q.paused = paused
	q.backlog.Note(q.pausedNote())
	for _, c := range q.byID {
		q.wake(c)
	}
}

func (q *Queue) wakeBy(at int64) {
	if at != 0 && (q.fx.Wake == 0 || at < q.fx.Wake) {
		q.fx.Wake = at
	}
}

func (q *Queue) touch() {
	if q.lastUsed = q.now; q.cfg.ExpireUnused > 0 && q.subscribed == 0 {
		q.wakeBy(clock.Add(q.now, q.cfg.ExpireUnused))
	}
}

// tick works out afresh when the next is needed; between ticks, that time only comes closer.
func (q *Queue) tick() {
	q.fx.Wake = 0
	if q.lastUsed == 0 {
		q.lastUsed = q.now
	}
	if q.cfg.ExpireUnused > 0 && q.subscribed == 0 {
		if at := clock.Add(q.lastUsed, q.cfg.ExpireUnused); at > q.now {
			q.wakeBy(at)
		} else {
			q.fx.Unused = true
		}
	}
	q.forget()
	q.crash.tick(q)
	if !q.cfg.HeadOnly {
		q.expireLevels()
	}
}

// Stats implements machine.Machine.
func (q *Queue) Stats() machine.Stats {
	return machine.Stats{
		Ready: q.readyTally(), Delayed: q.backlog.Delayed, Unacked: q.unacked, Dead: q.dead(),
		Consumers: q.subscribed, Oldest: q.oldestTime(), Paused: q.paused, Totals: q.totals,
	}
}
