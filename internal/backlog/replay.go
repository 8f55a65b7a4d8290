package backlog

import (
	"bytes"
	"cmp"
	"maps"
	"slices"

	"github.com/warren/warren/internal/codec"
)

// Replay applies one section of a record, keeping no reference to either.
// Operations on unknown entries are skipped, since a salvaged journal has gaps.
func (b *Backlog) Replay(record, ops []byte, note func(Note) error) error {
	r := reader{buf: ops}
	for len(r.buf) > 0 && b.Err == nil {
		var e Entry
		switch op := r.bytes(1)[0]; op {
		case opPush, opPushSame:
			lane := LaneID(r.uvarint())
			if size := r.header(&e); op == opPush {
				e.Data = r.bytes(size)
			} else {
				same := reader{buf: record}
				same.bytes(uint64(le.Uint32(r.fixed(4))))
				e.Data, r.short = same.bytes(size), r.short || same.short
			}
			if len(e.Data) > Large {
				e.Data = bytes.Clone(e.Data)
			}
			b.place(lane, &e)
		case opTake:
			l, through := b.Lane(LaneID(r.uvarint())), r.uint64()
			for b.Peek(l, &e) && e.Seq <= through {
				b.skip(l, &e)
				b.keep(e)
			}
		case opTrim:
			b.Trim(b.Lane(LaneID(r.uvarint())), r.uint64())
		case opTakeDue:
			for through := (Rank{int64(r.uint64()), r.uint64()}); b.takeDelayed(through, &e); {
				b.keep(e)
			}
		case opMove:
			lane, seq := LaneID(r.uvarint()), r.uint64()
			r.header(&e)
			if old := b.loose[seq]; old != nil {
				delete(b.loose, seq)
				e.Data, e.Owned = old.Data, old.Owned
				b.place(lane, &e)
			}
		case opRemove, opStart, opStartInDoubt:
			b.replaySpan(op, r.uint64(), le.Uint16(r.fixed(2)))
		case opClear:
			if lane := LaneID(r.uvarint()); lane == Delayed {
				b.ClearDelayed()
			} else {
				b.Clear(b.Lane(lane))
			}
		case opNote:
			if err := note(Note{r.fixed(1)[0], r.bytes(r.uvarint())}); err != nil {
				return err
			}
		default:
			return codec.ErrMalformed
		}
		if r.short {
			return codec.ErrMalformed
		}
	}
	return b.Err
}

func (b *Backlog) replaySpan(op byte, first uint64, count uint16) {
	for i := range uint64(count) {
		if op == opRemove {
			delete(b.loose, first+i)
		} else if e := b.loose[first+i]; e != nil {
			b.Start(e, op == opStartInDoubt)
		}
	}
}

func (b *Backlog) place(lane LaneID, e *Entry) {
	b.lastSeq = max(b.lastSeq, e.Seq)
	switch lane {
	case Loose:
		e.Own()
		b.keep(*e)
	case Delayed:
		b.delay(e)
	default:
		b.pack(b.Lane(lane), e)
	}
}

func (b *Backlog) keep(e Entry) {
	if b.loose == nil {
		b.loose = map[uint64]*Entry{}
	}
	b.loose[e.Seq] = &e
}

// Started reports whether any entry loaded or replayed so far is with user code.
func (b *Backlog) Started() bool {
	for _, e := range b.loose {
		if e.Flags&Started != 0 {
			return true
		}
	}
	return false
}

// Finish ends loading and replaying. It returns the loose entries, and the
// lanes that hold any entry, both in order.
func (b *Backlog) Finish() (loose []*Entry, lanes []*Lane) {
	loose = slices.SortedFunc(maps.Values(b.loose), func(x, y *Entry) int { return cmp.Compare(x.Seq, y.Seq) })
	b.loose = nil
	all := b.allLanes()
	slices.SortFunc(all, func(x, y *Lane) int { return cmp.Compare(x.id, y.id) })
	for _, l := range all {
		if l.Empty() {
			b.Release(l)
		} else {
			lanes = append(lanes, l)
		}
	}
	return loose, lanes
}
