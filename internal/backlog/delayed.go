package backlog

// Delayed entries start in a heap. A full heap is written out as a sorted run,
// which is a lane and so can be paged; taking merges the heap and the runs.
const (
	maxFresh      = 8192
	maxFreshBytes = 8 << 20
)

type delayed struct {
	fresh      Heap[Entry]
	freshBytes int64
	keyed      Heap[Entry] // these own their key, so recovery must find them without reading runs
	runs       Heap[*Lane] // ranked by their heads
	lastRun    *Lane
	lastRank   Rank // of the end of lastRun
}

func dueRank(e *Entry) Rank { return Rank{e.Due, e.Seq} }

func (b *Backlog) delay(e *Entry) {
	d := &b.delayed
	e.Own()
	b.Delayed.Add(e, 1)
	b.Resident += e.Weight()
	if e.Flags&Keyed != 0 {
		d.keyed.Push(dueRank(e), *e)
		return
	}
	d.fresh.Push(dueRank(e), *e)
	if d.freshBytes += e.Weight(); d.fresh.Len() >= maxFresh || d.freshBytes >= maxFreshBytes {
		b.flushFresh()
	}
}

func (b *Backlog) flushFresh() {
	d := &b.delayed
	if first := d.fresh.items[0].Rank; d.lastRun == nil || d.lastRun.Empty() || first.Before(d.lastRank) {
		d.lastRun = &Lane{id: run, tally: &b.Delayed}
		d.runs.Push(first, d.lastRun)
	}
	for d.fresh.Len() > 0 {
		e := b.popHeap(&d.fresh)
		b.pack(d.lastRun, &e)
		d.lastRank = dueRank(&e)
	}
}

func (b *Backlog) popHeap(h *Heap[Entry]) Entry {
	e := h.Pop()
	b.Delayed.Add(&e, -1)
	b.Resident -= e.Weight()
	if h == &b.delayed.fresh {
		b.delayed.freshBytes -= e.Weight()
	}
	return e
}

// first returns the rank of the next entry due, and its heap, or nil if it is in a run.
func (d *delayed) first() (rank Rank, from *Heap[Entry], ok bool) {
	if ok = d.runs.Len() > 0; ok {
		rank = d.runs.items[0].Rank
	}
	for _, h := range [...]*Heap[Entry]{&d.fresh, &d.keyed} {
		if h.Len() > 0 && (!ok || h.items[0].Before(rank)) {
			rank, from, ok = h.items[0].Rank, h, true
		}
	}
	return rank, from, ok
}

// NextDue returns when the next delayed entry is due, or 0 if there is none.
func (b *Backlog) NextDue() int64 {
	rank, _, _ := b.delayed.first()
	return rank.Major
}

// TakeDue makes the first delayed entry loose, if it is due by the given time.
func (b *Backlog) TakeDue(by int64, e *Entry) bool {
	if !b.takeDelayed(Rank{by, 1<<64 - 1}, e) {
		return false
	}
	if b.logs(e) {
		b.Log.takeDue(b.ID, dueRank(e))
	}
	return true
}

func (b *Backlog) takeDelayed(through Rank, e *Entry) bool {
	d := &b.delayed
	for b.Err == nil {
		rank, heap, ok := d.first()
		if !ok || through.Before(rank) {
			break
		}
		if heap != nil {
			*e = b.popHeap(heap)
			return true
		}
		// A run's rank is too low if a restart or a salvage dropped its head.
		l := d.runs.Pop()
		found := b.Peek(l, e) && dueRank(e) == rank
		if found {
			b.skip(l, e)
		}
		var next Entry
		if b.Peek(l, &next) {
			rank = dueRank(&next)
		}
		if !l.Empty() {
			d.runs.Push(rank, l)
		}
		if found {
			return true
		}
	}
	return false
}

// KeyedDelayed returns the delayed entries that have an ordering key.
func (b *Backlog) KeyedDelayed() []Ranked[Entry] { return b.delayed.keyed.items }

// ClearDelayed removes all delayed entries.
func (b *Backlog) ClearDelayed() {
	d := &b.delayed
	if b.Delayed.Count > 0 && b.Log != nil {
		b.Log.clear(b.ID, Delayed)
	}
	for _, r := range d.runs.items {
		for !r.Item.Empty() {
			b.dropHead(r.Item)
		}
	}
	for i := range d.keyed.items {
		b.Resident -= d.keyed.items[i].Item.Weight()
	}
	b.Resident -= d.freshBytes
	b.delayed, b.Delayed = delayed{}, Tally{}
}
