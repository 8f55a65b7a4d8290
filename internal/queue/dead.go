package queue

import (
	"slices"

	"github.com/warren/warren/internal/backlog"
	"github.com/warren/warren/internal/envelope"
	"github.com/warren/warren/internal/machine"
)

// The host is offered this many dead letters at a time, so that one whose
// target is missing does not hold up those behind it.
const (
	maxDying      = 1024
	maxDyingBytes = 16 << 20
)

// dying holds dead letters until the host has put them somewhere else.
type dying struct {
	entries []entry       // on offer, by Seq
	tally   backlog.Tally // of entries
	stalled bool          // some could not leave, so all count toward the limits
}

func (q *Queue) dead() backlog.Tally { return sum(q.dying.tally, q.backlog.Dead) }

func (q *Queue) keeps(r machine.Reason) bool { return q.cfg.Keep&(1<<r) != 0 }

// kill ends the life of a loose message.
func (q *Queue) kill(e *entry, ownsKey bool, reason machine.Reason, why string) {
	if ownsKey {
		q.releaseKey(e)
	}
	old := e.Seq
	switch {
	case !q.keeps(reason):
		q.backlog.Remove(e)
		q.totals.Dropped[reason]++
		return
	case why != "":
		q.backlog.Remove(e)
		e.Data, e.Owned, old = envelope.WithError(e.Data, why), true, 0
	}
	// A new number gives dead letters one rising order, by which a target can drop repeats.
	e.Seq, e.Reason = q.backlog.NextSeq(), reason
	q.bury(old, e)
}

// bury adds a dead letter that was numbered old, or that is new if old is 0.
func (q *Queue) bury(old uint64, e *entry) {
	e.Flags &= backlog.Transient
	e.Due, e.Expires, e.Time = 0, 0, q.now
	switch offer := q.backlog.Dead.Count == 0 && q.dying.hasRoom(); {
	case offer && old == 0:
		q.backlog.PushLoose(e)
		q.offer(e)
	case offer:
		q.backlog.Update(old, e)
		q.offer(e)
	case old == 0:
		q.backlog.Push(q.backlog.Lane(backlog.Dead), e)
	default:
		q.backlog.Move(old, q.backlog.Lane(backlog.Dead), e)
	}
}

func (d *dying) hasRoom() bool { return len(d.entries) < maxDying && d.tally.Bytes < maxDyingBytes }

func (q *Queue) offer(e *entry) {
	e.Reason = min(e.Reason, machine.AttemptLimit) // it may come from disk, and indexes the totals
	q.dying.entries = append(q.dying.entries, *e)
	q.dying.tally.Add(e, 1)
	q.fx.Resident += e.Weight()
	q.fx.Dying = true
}

// DeadLetters implements machine.Machine.
func (q *Queue) DeadLetters() []entry { return q.dying.entries }

// deadDone removes the dead letters that have left, which are listed in order.
func (q *Queue) deadDone(done []machine.Settlement) {
	d := &q.dying
	d.entries = slices.DeleteFunc(d.entries, func(e entry) bool {
		for len(done) > 0 && done[0].Tag < e.Seq {
			done = done[1:]
		}
		if len(done) == 0 || done[0].Tag != e.Seq {
			return false
		}
		if done[0].Outcome == machine.Ack {
			q.totals.DeadLettered[e.Reason]++
		} else {
			q.totals.Dropped[e.Reason]++
		}
		q.forgetDead(&e)
		return true
	})
	var e entry
	for q.backlog.Dead.Count > 0 && d.hasRoom() && q.backlog.Peek(q.backlog.Lane(backlog.Dead), &e) {
		q.backlog.Take(q.backlog.Lane(backlog.Dead), &e)
		q.offer(&e)
	}
	if len(d.entries) == 0 {
		*d = dying{}
	}
}

func (q *Queue) forgetDead(e *entry) {
	q.backlog.Remove(e)
	q.dying.tally.Add(e, -1)
	q.fx.Resident -= e.Weight()
}

func (q *Queue) purgeDead() {
	q.totals.Purged += q.dead().Count
	q.backlog.Clear(q.backlog.Lane(backlog.Dead))
	for i := range q.dying.entries {
		q.forgetDead(&q.dying.entries[i])
	}
	q.dying = dying{}
}
