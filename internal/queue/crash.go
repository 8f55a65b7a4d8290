package queue

import (
	"github.com/warren/warren/internal/backlog"
	"github.com/warren/warren/internal/clock"
	"github.com/warren/warren/internal/machine"
)

// isolation delivers the messages that were with user code during a crash one
// at a time, so that another crash shows which of them is the cause.
type isolation struct {
	alone uint64 // the Seq of the suspect that is out; nothing else is delivered meanwhile
	until int64
	// Once patience has run out, only repeat suspects go alone; after a second time, none.
	impatience uint8
}

func (s *isolation) isolate(q *Queue, e *entry) {
	wait, repeat := machine.Patience(0), e.Flags&backlog.Repeat != 0
	if repeat {
		wait = machine.Patience(e.Attempts)
	}
	if s.impatience == 0 || s.impatience == 1 && repeat {
		s.alone, s.until = e.Seq, clock.Add(q.Now, wait)
		q.WakeBy(s.until)
	}
}

func (s *isolation) tick(q *Queue) {
	switch {
	case s.alone == 0:
	case s.until <= q.Now:
		*s = isolation{impatience: s.impatience + 1}
	default:
		q.WakeBy(s.until)
	}
}

// takeBack makes ready the living messages that were loose when the process ended.
// If the blame is shared with other machines, only a repeat suspect was alone in the broker.
func (q *Queue) takeBack(loose []*entry, shared bool) {
	started := 0
	for _, e := range loose {
		if e.Flags&backlog.Started != 0 {
			started++
		}
	}
	for _, e := range loose {
		if e.Flags&backlog.Started != 0 && q.accuse(e, started == 1 && (!shared || e.Flags&backlog.Repeat != 0)) {
			q.kill(e, e.Flags&backlog.Keyed != 0, machine.AttemptLimit, "the process ended while handling it")
		} else {
			q.restore(e)
		}
	}
}

// accuse counts the attempt that a crash cut short, and reports whether it was the last.
// Only a message that was out alone can be blamed.
func (q *Queue) accuse(e *entry, alone bool) bool {
	e.Attempts++
	if e.Flags&backlog.Doubt != 0 {
		e.Flags, alone = e.Flags|backlog.Grace, false
	}
	e.Flags = e.Flags&^(backlog.Started|backlog.Doubt) | backlog.Redelivered
	if q.Cfg.MaxAttempts == machine.Never {
		return false
	}
	if e.Flags&backlog.Suspect != 0 {
		// Crashing again settles the doubt about the first time.
		e.Flags = e.Flags&^backlog.Grace | backlog.Repeat
	}
	e.Flags |= backlog.Suspect
	return alone && q.exhausted(e)
}
