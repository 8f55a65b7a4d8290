package stream

import (
	"maps"
	"slices"

	"github.com/warren/warren/internal/clock"
	"github.com/warren/warren/internal/machine"
)

// isolation delivers the messages that were with user code during a crash one
// at a time, so that another crash shows which of them is the cause.
type isolation struct {
	consumer, tag uint64 // the suspect that is out; groups get nothing else meanwhile
	until         int64  // 0 if none is
	impatient     bool   // patience has run out, and nothing more goes alone
}

// admit reports whether r may be assigned, after cutting it down to one message if that is a suspect.
func (i *isolation) admit(s *Stream, c *consumer, r *run) bool {
	if i.until != 0 {
		return c.group.name == ""
	}
	if r.from < r.of.suspect && !i.impatient {
		wait := machine.Patience(max(r.of.attempts[r.from], 1) - 1)
		r.to, *i = r.from+1, isolation{consumer: c.id, tag: r.tag, until: clock.Add(s.Now, wait)}
		s.WakeBy(i.until)
	}
	return true
}

func (i *isolation) review(s *Stream) {
	if i.until != 0 && (i.until <= s.Now || !s.Holds(i.consumer, i.tag)) {
		*i = isolation{impatient: s.Holds(i.consumer, i.tag)}
		s.serveAll()
	}
}

// repeats reports whether a message is a suspect that has failed twice, given where the suspects end.
func repeats(offset, suspect int64, attempts uint32) bool { return offset < suspect && attempts >= 2 }

// takeBack counts an attempt for each message that was with user code when the
// process ended. Only one that was out alone, or the one suspect out, can be blamed.
// If the blame is shared with other machines, only a repeat suspect was alone in the broker.
func (s *Stream) takeBack(crashed, shared bool) {
	var all []*progress
	var out, suspects int64
	for _, name := range slices.Sorted(maps.Keys(s.groups)) {
		for _, p := range s.groups[name].parts {
			all, out = append(all, p), out+p.out.size()
			for _, r := range p.out {
				suspects += max(min(r.to, p.suspect)-r.from, 0)
			}
		}
	}
	for _, p := range all {
		suspect := p.suspect
		for _, r := range slices.Clone(p.out) {
			for offset := r.from; offset < r.to; offset++ {
				attempts := p.attempts[offset] + 1
				alone := (out == 1 || suspects == 1 && offset < suspect) && (!shared || repeats(offset, suspect, attempts-1))
				if s.exhausted(attempts) && alone {
					s.kill(p, offset, attempts, machine.AttemptLimit, "the process ended while handling it")
				} else {
					s.change(p, fact{kind: failed, span: span{from: offset}, attempts: attempts})
				}
			}
			if s.change(p, fact{kind: returned, span: r}); s.Cfg.MaxAttempts != machine.Never && r.to > p.suspect {
				s.change(p, fact{kind: accused, span: r})
			}
		}
		if crashed { // any message may have been delivered unrecorded
			s.change(p, fact{kind: seen, span: span{to: p.part.end}})
		}
		p.todo = p.done.complement()
	}
}
