package backlog

import (
	"errors"
	"fmt"

	"github.com/warren/warren/internal/codec"
)

const (
	// Large is the size above which a lane keeps an entry's Data instead of
	// copying it, so that a fan-out shares one copy. Such Data must be the
	// caller's to give away.
	Large = 16 << 10

	blockSize     = 64 << 10
	runBlockSize  = 16 << 10 // every run of delayed entries may have one in memory
	blockOverhead = 168

	// A queue has a lane for each ordering key that is held up, so there may be very many.
	manyLanes        = 256
	crowdedBlockSize = 4 << 10
)

// A Tally counts entries and the bytes of their bodies.
type Tally struct{ Count, Bytes int64 }

// Add counts e in, or out if sign is -1.
func (t *Tally) Add(e *Entry, sign int64) {
	t.Count += sign
	t.Bytes += sign * int64(e.Size)
}

// Plus returns the sum of t and o.
func (t Tally) Plus(o Tally) Tally { return Tally{t.Count + o.Count, t.Bytes + o.Bytes} }

func (t *Tally) merge(o Tally, sign int64) {
	t.Count += sign * o.Count
	t.Bytes += sign * o.Bytes
}

// A block packs consecutive entries without pointers, so that a long backlog
// costs the garbage collector nothing. Its bytes are only ever appended to.
type block struct {
	data      []byte   // nil while it is only on disk
	buffer    *buffer  // of data, if it may be used again
	tail      []byte   // the Data of a last entry that is Large
	at        Location // zero until it is on disk
	left      Tally    // not yet taken
	transient Tally    // the part of left that a restart drops
	sealed    bool

	// Of its last entry, by which a stream finds its way.
	lastSeq  uint64
	lastTime int64
	fold     fold
}

func (b *block) onDisk() int64 { return int64(b.at.Length) + b.fold.length }

func (b *block) weight() int64 { return int64(cap(b.data) + len(b.tail)) }

func (b *block) malformed() error {
	return fmt.Errorf("segment %d at offset %d: %w", b.at.Segment, b.at.Offset, codec.ErrMalformed)
}

// entry decodes the entry at off and returns the offset of the next, or 0 if the block is malformed.
func (b *block) entry(off int, e *Entry) int {
	header, size := e.parseHeader(b.data[min(off, len(b.data)):])
	start, end := off+header, off+header+size
	switch {
	case header == 0:
		return 0
	case end <= len(b.data):
		e.Data = b.data[start:end:end]
		return end
	case start == len(b.data) && size == len(b.tail):
		e.Data = b.tail
		return end
	}
	return 0
}

// A LaneID names a lane in the journal. Those below Dead are the priorities.
type LaneID uint64

// The lanes with fixed names, and the places that are no lane.
const (
	Dead    LaneID = 256 + iota // dead letters waiting for their target
	Loose                       // in no lane: the machine holds it
	Delayed                     // waiting for its due time
	run                         // in an image: sorted delayed entries
	firstDynamic
)

// NumberedLane returns the name of a stream's lane, counting from 0.
func NumberedLane(n int) LaneID {
	if LaneID(n) < Dead {
		return LaneID(n)
	}
	return LaneID(n) - Dead + firstDynamic
}

// A Lane is a first-in first-out list of entries, in memory or paged out.
type Lane struct {
	id      LaneID
	tally   *Tally
	blocks  []*block
	off     int    // of the head in blocks[0]
	next    int    // of the entry after the head, once it has been peeked at
	segment uint64 // the file that its blocks are being added to
}

// ID returns the lane's name.
func (l *Lane) ID() LaneID { return l.id }

// Empty reports whether the lane has no entry.
func (l *Lane) Empty() bool { return len(l.blocks) == 0 }

func (b *Backlog) pack(l *Lane, e *Entry) {
	large := len(e.Data) > Large
	need := e.headerSize()
	if !large {
		need += len(e.Data)
	}
	var last *block
	if n := len(l.blocks); n > 0 {
		last = l.blocks[n-1]
		// A salvage can leave a gap, which an index must see.
		if b.Indexed && e.Seq != last.lastSeq+1 && l.id != Dead {
			last.sealed = true
		}
	}
	if last == nil || last.sealed || cap(last.data)-len(last.data) < need {
		last = b.grow(l, last, need, large)
	}
	last.data = e.appendHeader(last.data)
	if large {
		last.tail, last.sealed = e.Data, true
		b.Resident += int64(len(e.Data))
	} else {
		last.data = append(last.data, e.Data...)
	}
	last.buffer.retain()
	last.lastSeq, last.lastTime = e.Seq, e.Time
	last.left.Add(e, 1)
	l.tally.Add(e, 1)
	if e.Flags&Transient != 0 {
		last.transient.Add(e, 1)
	}
}

func (b *Backlog) crowded() bool { return !b.Indexed && len(b.lanes) > manyLanes }

// grow adds a block. Sizes double, so that a short lane takes little memory.
func (b *Backlog) grow(l *Lane, last *block, need int, large bool) *block {
	size := need
	if last != nil && !large {
		limit := max(blockSize, 32*need)
		if l.id == run {
			limit = runBlockSize
		}
		if last.sealed && b.crowded() {
			limit = crowdedBlockSize
		}
		size = max(min(2*max(cap(last.data), int(last.at.Length), need), limit), need)
	}
	next := new(block)
	next.data, next.buffer = b.allocate(size, need)
	l.blocks = append(l.blocks, next)
	b.Resident += next.weight() + blockOverhead
	return next
}

// Peek decodes the head of l into e. It reports false if l is empty or cannot be read: see Err.
func (b *Backlog) Peek(l *Lane, e *Entry) bool {
	for len(l.blocks) > 0 && b.Err == nil {
		head := l.blocks[0]
		if head.data == nil && !b.load(l, head) {
			continue
		}
		if l.next = head.entry(l.off, e); l.next == 0 {
			b.Err = head.malformed()
			return false
		}
		if e.buffer = head.buffer; !b.stale(e) {
			return true
		}
		l.off = l.next
	}
	return false
}

// stale reports whether e is a transient entry from before a restart, which no tally counts any more.
func (b *Backlog) stale(e *Entry) bool { return e.Flags&Transient != 0 && e.Seq <= b.staleThrough }

func (b *Backlog) load(l *Lane, head *block) bool {
	if head.fold.segment != 0 {
		b.unfoldHead(l)
		return false
	}
	data, err := b.disk.Read(nil, head.at)
	switch {
	case errors.Is(err, ErrLost):
		b.dropHead(l)
	case err != nil:
		b.Err = err
	default:
		head.data = data
		b.Resident += head.weight()
	}
	return err == nil
}

// skip removes e, which Peek has just returned.
func (b *Backlog) skip(l *Lane, e *Entry) {
	head := l.blocks[0]
	l.off = l.next
	l.tally.Add(e, -1)
	head.left.Add(e, -1)
	if e.Flags&Transient != 0 {
		head.transient.Add(e, -1)
	}
	if head.left.Count <= 0 {
		b.dropHead(l)
	}
}

func (b *Backlog) dropHead(l *Lane) {
	head := l.blocks[0]
	l.tally.merge(head.left, -1)
	b.Resident -= head.weight() + blockOverhead
	b.Freed += head.onDisk()
	b.release(head.buffer)
	head.data, head.buffer, head.tail, head.left = nil, nil, nil, Tally{}
	l.blocks[0], l.off = nil, 0
	if l.blocks = l.blocks[1:]; len(l.blocks) == 0 {
		l.blocks, l.segment = nil, 0
	}
}

// Scan shows the entries of l in order, removing none, until visit returns false.
func (b *Backlog) Scan(l *Lane, visit func(*Entry) bool) error {
	var e Entry
	off := l.off
	b.shown++
	for _, stored := range l.blocks {
		parts, err := stored.parts(b.disk)
		if err != nil {
			return err
		}
		for _, blk := range parts {
			if err := blk.fetch(b.disk); err != nil {
				return err
			}
			for left := blk.left.Count; left > 0; {
				if off = blk.entry(off, &e); off == 0 {
					return blk.malformed()
				}
				if b.stale(&e) {
					continue
				}
				if left--; !visit(&e) {
					return nil
				}
			}
			off = 0
		}
	}
	return nil
}

// fetch reads a copy of a block back from disk. One that a salvage gave up comes back empty.
func (b *block) fetch(disk Disk) (err error) {
	if b.data == nil {
		b.data, err = disk.Read(nil, b.at)
	}
	if errors.Is(err, ErrLost) {
		*b, err = block{}, nil
	}
	return err
}
