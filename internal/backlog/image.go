package backlog

import (
	"bytes"
	"slices"

	"github.com/warren/warren/internal/codec"
)

// The records of an image. Their numbers are part of the storage format.
const (
	recordNote    byte = 1
	recordHead    byte = 2
	recordBlock   byte = 3 // repeats the head and names its lane, so that a salvage can use it alone
	recordLoose   byte = 4
	recordDelayed byte = 5
)

const (
	minPage           = 128 << 10 // less than this stays in the image: a file would cost more
	minSegment        = 256 << 10
	maxSegment        = 16 << 20
	maxIndexedSegment = 64 << 20
	recordSize        = 256 << 10
)

// An Image is a backlog at one moment. It shares the entries' bytes, which
// never change, so capturing is cheap and the rest needs no lock.
type Image struct {
	Notes []Note  // the owner adds its own state
	Loose []Entry // and the entries it holds

	from    *Backlog
	minPage int
	short   bool // of memory
	crowded bool // with lanes
	head    imageHead
	lanes   []laneImage
	delayed []Entry
}

type imageHead struct {
	lastSeq, staleThrough uint64
	lastLane              LaneID
}

func (h *imageHead) code(c *codec.Codec) {
	codec.Int(c, &h.lastSeq)
	codec.Int(c, &h.staleThrough)
	codec.Int(c, &h.lastLane)
}

type laneImage struct {
	Lane
	from   *Lane
	rank   Rank    // of a run's head
	copies []block // of Lane.blocks, which only Adopt may look into
	folds  []folding
}

// Capture returns the present state. If memory is short, Page writes out
// smaller lanes than usual, and Adopt lets go of the blocks that are being read too.
func (b *Backlog) Capture(memoryIsShort bool) *Image {
	m := &Image{from: b, minPage: minPage, short: memoryIsShort, head: imageHead{b.lastSeq, b.staleThrough, b.lastLane}}
	if b.shown++; memoryIsShort {
		m.minPage /= 32
	}
	if m.crowded = b.crowded(); m.crowded {
		m.minPage = crowdedBlockSize / 2
	}
	for _, l := range b.allLanes() {
		m.addLane(l, Rank{})
	}
	for _, r := range b.delayed.runs.items {
		m.addLane(r.Item, r.Rank)
	}
	for _, h := range [...]*Heap[Entry]{&b.delayed.fresh, &b.delayed.keyed} {
		for i := range h.items {
			m.delayed = append(m.delayed, h.items[i].Item)
		}
	}
	return m
}

func (m *Image) addLane(l *Lane, rank Rank) {
	if l.Empty() {
		return
	}
	li := laneImage{Lane: *l, from: l, rank: rank, copies: make([]block, len(l.blocks))}
	li.blocks = slices.Clone(l.blocks)
	for i, blk := range l.blocks {
		li.copies[i] = *blk
	}
	// Seal a tail that is worth paging, so that Page may write all of it.
	if last := len(l.blocks) - 1; li.unpaged() >= m.minPage {
		l.blocks[last].sealed, li.copies[last].sealed = true, true
	}
	m.lanes = append(m.lanes, li)
}

func (l *laneImage) unpaged() (size int) {
	for i := len(l.copies) - 1; i >= 0 && l.copies[i].at.Segment == 0; i-- {
		size += len(l.copies[i].data) + len(l.copies[i].tail)
	}
	return size
}

// Page writes the blocks that are only in memory to disk. A lane with little
// to write keeps it in the image.
func (m *Image) Page() error {
	var shared sharedSegment
	for i := range m.lanes {
		l := &m.lanes[i]
		if size := l.unpaged(); size >= m.minPage && size < minPage && m.crowded && l.id >= firstDynamic {
			if err := shared.add(m.from.disk, l); err != nil {
				return err
			}
		} else if size >= m.minPage {
			if err := l.page(m.from.disk, m.from.indexes(l.id)); err != nil {
				return err
			}
		} else if head := &l.copies[0]; head.data != nil && (len(l.copies) == 1 || l.copies[1].at.Segment == 0) {
			// One block is not worth keeping its segment for, unless it is large and most of it.
			if size := len(head.data); size < m.minPage || int(head.at.Offset) > size {
				head.at, l.segment = Location{}, 0
			}
		}
	}
	return shared.write(m.from.disk)
}

// A sharedSegment gathers the blocks of short lanes, for which a file and a sync each would take too long.
// It is small, since any one of them keeps it.
type sharedSegment struct {
	blocks []*block
	size   int
}

func (s *sharedSegment) add(disk Disk, l *laneImage) error {
	for i := range l.copies {
		if blk := &l.copies[i]; blk.at.Segment == 0 {
			s.blocks, s.size = append(s.blocks, blk), s.size+len(blk.data)+len(blk.tail)
		}
	}
	if l.segment = 0; s.size < minSegment {
		return nil
	}
	return s.write(disk)
}

func (s *sharedSegment) write(disk Disk) error {
	if len(s.blocks) == 0 {
		return nil
	}
	parts := make([][][]byte, len(s.blocks))
	for i, blk := range s.blocks {
		parts[i] = [][]byte{blk.data, blk.tail}
	}
	places, err := disk.Write(0, parts)
	for i, at := range places {
		s.blocks[i].at = at
	}
	s.blocks, s.size = s.blocks[:0], 0
	return err
}

// page fills segments up to an eighth of the lane, which bounds the space that a half-read one wastes.
func (l *laneImage) page(disk Disk, indexed bool) error {
	var total, used int
	todo := l.copies
	for len(todo) > 0 && todo[0].at.Segment != 0 {
		total, used = total+int(todo[0].onDisk()), int(todo[0].at.Offset+todo[0].at.Length)
		todo = todo[1:]
	}
	if total == 0 {
		l.segment = 0
	}
	limit := min(max((total+l.unpaged())/8, minSegment), maxSegment)
	if indexed {
		limit = min(max((total+l.unpaged())/8, minSegment), maxIndexedSegment)
	}
	for len(todo) > 0 {
		if used >= limit {
			l.segment, used = 0, 0
		}
		var parts [][][]byte
		for len(parts) < len(todo) && (used < limit || len(todo)-len(parts) <= 2) {
			blk := &todo[len(parts)]
			parts, used = append(parts, [][]byte{blk.data, blk.tail}), used+len(blk.data)+len(blk.tail)
		}
		places, err := disk.Write(l.segment, parts)
		if err != nil {
			return err
		}
		for i, at := range places {
			todo[i].at, l.segment = at, at.Segment
		}
		todo = todo[len(parts):]
	}
	if indexed {
		return l.foldSegments(disk)
	}
	return nil
}

// Segments appends the segments that the image refers to.
func (m *Image) Segments(dst []uint64) []uint64 {
	for i := range m.lanes {
		for blk := range m.lanes[i].folded {
			for _, s := range [...]uint64{blk.fold.segment, blk.at.Segment} {
				if s != 0 && (len(dst) == 0 || dst[len(dst)-1] != s) {
					dst = append(dst, s)
				}
			}
		}
	}
	return dst
}

// Adopt frees the memory of what Page wrote. It needs the same exclusion as the backlog's methods.
func (m *Image) Adopt() {
	for i := range m.lanes {
		l := &m.lanes[i]
		for j, blk := range l.blocks {
			at := l.copies[j].at
			if blk.left.Count == 0 { // taken meanwhile
				m.from.Freed += max(int64(at.Length)-int64(blk.at.Length), 0)
				continue
			}
			l.from.segment, blk.at = l.segment, at
			if at.Segment != 0 && (blk != l.from.blocks[0] || len(blk.tail) > 0 || m.short || m.crowded) {
				m.from.Resident -= blk.weight()
				blk.data, blk.buffer, blk.tail, blk.sealed = nil, nil, nil, true
			}
		}
		for _, f := range l.folds {
			m.from.adoptFold(l.from, l.blocks[f.from:f.to], f.block)
		}
	}
}

// Encode gives the image as records, each valid during its call. If whole is
// set they hold the paged blocks too, instead of referring to them.
func (m *Image) Encode(whole bool, emit func(record []byte) error) error {
	c := &codec.Codec{}
	put := func(kind byte, fields func()) {
		if c.Err == nil {
			c.Buf = append(c.Buf[:0], kind)
			fields()
			c.Err = emit(c.Buf)
		}
	}
	put(recordHead, func() { m.head.code(c) })
	for _, n := range m.Notes {
		put(recordNote, func() { c.Buf = append(append(c.Buf, n.Kind), n.Data...) })
	}
	for i := range m.lanes {
		l := &m.lanes[i]
		off := l.off
		putBlock := func(blk block) {
			if whole && c.Err == nil {
				c.Err, blk.at = blk.fetch(m.from.disk), Location{}
			}
			put(recordBlock, func() {
				m.head.code(c)
				codeLane(c, &l.id, &l.rank)
				if blk.code(c, &off, m.from.indexes(l.id)); blk.at.Segment == 0 {
					c.Buf = append(append(c.Buf, blk.data...), blk.tail...)
				}
			})
			off = 0
		}
		for blk := range l.folded {
			if !whole {
				putBlock(*blk)
			} else if c.Err == nil {
				var parts []block
				parts, c.Err = blk.parts(m.from.disk)
				for _, part := range parts {
					putBlock(part)
				}
			}
		}
	}
	for kind, entries := range [...][]Entry{recordLoose: m.Loose, recordDelayed: m.delayed} {
		for len(entries) > 0 && c.Err == nil {
			put(byte(kind), func() {
				for ; len(entries) > 0 && len(c.Buf) < recordSize; entries = entries[1:] {
					c.Buf = entries[0].Append(c.Buf)
				}
			})
		}
	}
	return c.Err
}

func codeLane(c *codec.Codec, id *LaneID, rank *Rank) {
	codec.Int(c, id)
	codec.Int(c, &rank.Major)
	codec.Int(c, &rank.Minor)
}

func (b *block) code(c *codec.Codec, off *int, indexed bool) {
	codec.Int(c, off)
	codec.Int(c, &b.at.Segment)
	codec.Int(c, &b.at.Offset)
	codec.Int(c, &b.at.Length)
	for _, n := range [...]*int64{&b.left.Count, &b.left.Bytes, &b.transient.Count, &b.transient.Bytes} {
		codec.Int(c, n)
	}
	if indexed {
		codec.Int(c, &b.lastSeq)
		codec.Int(c, &b.lastTime)
		codec.Int(c, &b.fold.segment)
		codec.Int(c, &b.fold.length)
	}
}

// A Loader fills an empty backlog from the records of an image.
type Loader struct {
	Backlog *Backlog
	Restart bool // drop the transient entries
	Note    func(Note) error
	lane    *Lane // of the last block, and its rank
	rank    Rank
}

// Load takes the next record, keeping no reference to it.
func (d *Loader) Load(record []byte) error {
	if len(record) == 0 {
		return codec.ErrMalformed
	}
	c := codec.Reader(record[1:])
	switch record[0] {
	case recordNote:
		if len(c.Buf) == 0 {
			return codec.ErrMalformed
		}
		return d.Note(Note{c.Buf[0], c.Buf[1:]})
	case recordHead:
		d.loadHead(c)
	case recordBlock:
		d.loadHead(c)
		d.loadLane(c)
		d.loadBlock(c)
	case recordLoose:
		return d.loadEntries(Loose, c.Buf)
	case recordDelayed:
		return d.loadEntries(Delayed, c.Buf)
	default:
		return codec.ErrMalformed
	}
	return c.Err
}

func (d *Loader) loadHead(c *codec.Codec) {
	var h imageHead
	h.code(c)
	b := d.Backlog
	if b.lastSeq, b.staleThrough, b.lastLane = h.lastSeq, h.staleThrough, max(h.lastLane, firstDynamic); d.Restart {
		b.staleThrough = b.lastSeq
	}
}

func (d *Loader) loadLane(c *codec.Codec) {
	var id LaneID
	var rank Rank
	switch codeLane(c, &id, &rank); {
	case id != run:
		d.lane = d.Backlog.Lane(id)
	case d.lane == nil || d.lane.id != run || d.rank != rank:
		d.lane, d.rank = &Lane{id: run, tally: &d.Backlog.Delayed}, rank
		d.Backlog.delayed.runs.Push(rank, d.lane)
	}
}

func (d *Loader) loadBlock(c *codec.Codec) {
	blk, off := &block{sealed: true}, 0
	if blk.code(c, &off, d.Backlog.indexes(d.lane.id)); d.Restart {
		blk.left.merge(blk.transient, -1)
		blk.transient = Tally{}
	}
	if blk.at.Segment == 0 {
		blk.data = bytes.Clone(c.Buf)
	}
	switch {
	case c.Err != nil || blk.left.Count <= 0:
		return
	case off < 0 || blk.at.Segment == 0 && (len(blk.data) == 0 || blk.fold.segment != 0) ||
		blk.at.Segment != 0 && d.Backlog.disk == nil:
		c.Fail(codec.ErrMalformed)
		return
	case d.lane.Empty():
		d.lane.off = off
	}
	d.lane.blocks = append(d.lane.blocks, blk)
	d.lane.tally.merge(blk.left, 1)
	d.Backlog.Resident += blk.weight() + blockOverhead
}

func (d *Loader) loadEntries(lane LaneID, buf []byte) error {
	for len(buf) > 0 {
		var e Entry
		n := e.Parse(buf)
		if n == 0 {
			return codec.ErrMalformed
		}
		if buf = buf[n:]; !d.Restart || e.Flags&Transient == 0 {
			e.Data, e.Owned = bytes.Clone(e.Data), true
			d.Backlog.place(lane, &e)
		}
	}
	return nil
}
