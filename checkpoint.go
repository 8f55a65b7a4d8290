package warren

import (
	"cmp"
	"encoding/binary"
	"slices"
	"time"

	"github.com/warren/warren/internal/machine"
	"github.com/warren/warren/storage"
)

// A checkpoint moves waiting messages from memory to segments, and lets the journal
// and emptied segments be deleted. One is due when any of these has built up.
const (
	checkpointJournal = 16 << 20 // or the size of the last checkpoint, so that its cost is amortised
	checkpointFreed   = 16 << 20
	checkpointGrowth  = 24 << 20

	// repairInterval spaces the checkpoints that can do no good until something else changes.
	repairInterval = 250 * time.Millisecond
)

func (d *disk) wake() {
	if d != nil {
		select {
		case d.due <- struct{}{}:
		default:
		}
	}
}

// free notes bytes on disk that are no longer needed.
func (d *disk) free(bytes int64) {
	if d != nil && d.freed.Add(bytes) >= checkpointFreed {
		d.wake()
	}
}

// grew notes the memory in use after an increase.
func (d *disk) grew(used int64) {
	if d != nil && used >= d.memoryMark.Load() {
		d.wake()
	}
}

// keepPace holds back a caller who adds messages faster than checkpoints page them out.
func (d *disk) keepPace() {
	for d != nil && d.broker.memory.used.Load() >= d.memoryMark.Load()+checkpointGrowth && d.store.Err() == nil && d.broker.running.Err() == nil {
		time.Sleep(time.Millisecond)
	}
}

func (d *disk) checkpointDue() bool {
	b := d.broker
	return d.store.Err() != nil || d.store.JournalBytes() >= d.journalLimit.Load() || d.freed.Load() >= checkpointFreed ||
		b.memory.used.Load() >= d.memoryMark.Load() || b.MemoryLimitReached()
}

// maintain makes checkpoints until the broker closes.
func (d *disk) maintain() {
	b := d.broker
	for b.running.Err() == nil {
		if !d.checkpointDue() {
			_ = b.wait(b.running, d.due)
			continue
		}
		failed, before := d.store.Err() != nil, b.memory.used.Load()
		err := cmp.Or(d.checkpoint(), d.store.Err())
		if failed && err == nil {
			b.cfg.Logger.Info("storage is repaired")
			b.retryStalled()
		}
		if err != nil || b.MemoryLimitReached() && b.memory.used.Load() == before {
			select {
			case <-time.After(repairInterval):
			case <-b.running.Done():
			}
		}
	}
}

// A capture is one host's part in a checkpoint.
type capture struct {
	host    *host
	machine machine.Machine
	image   machine.Image
}

// capture needs the host's lock.
func (h *host) capture(dst []capture, memoryIsShort bool) []capture {
	if h.machine != nil {
		if image := h.machine.Capture(false, memoryIsShort); image != nil {
			return append(dst, capture{h, h.machine, image})
		}
	}
	return dst
}

// cut captures the state that matches the journal so far. Hosts that are not durable are captured only to be paged.
func (d *disk) cut() (cut storage.Cut, steps []*step, captures []capture) {
	b := d.broker
	short := b.memory.used.Load() >= min(b.memory.limit/2, 2*checkpointGrowth)
	b.mu.RLock()
	defer b.mu.RUnlock()
	if b.cluster == nil {
		steps = b.describe(false)
	}
	hosts := b.hosts()
	for _, h := range hosts {
		if h.durable {
			h.mu.Lock()
		}
	}
	cut = d.store.Cut()
	for _, h := range hosts {
		if h.durable {
			captures = h.capture(captures, short)
			h.mu.Unlock()
		}
	}
	for _, h := range hosts {
		if !h.durable && !b.closed.Load() {
			h.mu.Lock()
			captures = h.capture(captures, short)
			h.mu.Unlock()
		}
	}
	return cut, steps, captures
}

func (d *disk) checkpoint() error {
	b := d.broker
	d.freed.Store(0)
	lastSteps := d.steps.Load()
	cut, steps, captures := d.cut()
	var durable, scratch []uint64
	for _, c := range captures {
		if err := c.image.Page(); err != nil {
			return err
		}
		if c.host.durable {
			durable = c.image.Segments(durable)
		} else {
			scratch = c.image.Segments(scratch)
		}
	}
	err := d.store.Commit(cut, segmentIDs(durable), segmentIDs(scratch), func(emit func([]byte) error) error {
		return writeCheckpoint(steps, captures, false, emit)
	})
	if err != nil {
		return err
	}
	// That ticket may have failed for good, but its change is stored now.
	d.steps.CompareAndSwap(lastSteps, 0)
	for _, c := range captures {
		if c.host.mu.Lock(); c.host.machine == c.machine {
			c.image.Adopt()
		}
		c.host.release()
	}
	size := d.store.Stats().CheckpointBytes
	d.journalLimit.Store(max(checkpointJournal, size))
	d.memoryMark.Store(b.memory.used.Load() + min(max(checkpointGrowth, size), b.memory.limit/2))
	return nil
}

func segmentIDs(segments []uint64) []storage.SegmentID {
	ids := make([]storage.SegmentID, len(segments))
	for i, s := range segments {
		ids[i] = storage.SegmentID(s)
	}
	return ids
}

// writeCheckpoint writes the durable hosts, or for whole every capture, with the messages in place of references to segments.
func writeCheckpoint(steps []*step, captures []capture, whole bool, emit func([]byte) error) error {
	var buf []byte
	for some := range slices.Chunk(steps, 256) {
		buf = encodeSteps(buf[:0], some)
		if err := emit(buf); err != nil {
			return err
		}
	}
	for _, c := range captures {
		if !c.host.durable && !whole {
			continue
		}
		err := c.image.Encode(whole, func(record []byte) error {
			buf = append(binary.AppendUvarint(append(buf[:0], recordImage), c.host.id), record...)
			return emit(buf)
		})
		if err != nil {
			return err
		}
	}
	return nil
}

// close needs every host to have been shut.
func (d *disk) close() error {
	b := d.broker
	b.mu.Lock()
	for _, h := range b.hosts() {
		h.reading = false // every delivery is on record now
	}
	b.mu.Unlock()
	err := d.checkpoint()
	return storageError(cmp.Or(d.store.Close(), err))
}
