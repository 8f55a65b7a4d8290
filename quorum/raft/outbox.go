package raft

import (
	"fmt"
	"slices"
	"sync"

	"github.com/warren/warren/quorum"
)

const (
	// While this many batches are in flight, further commands pile up into one,
	// unless there are enough to fill it.
	smallBatches = 2
	maxBatches   = 16
	// commandOverhead keeps a batch of empty commands within bounds.
	commandOverhead = 16
	// largeResults is how much a group should not go on holding for an idle submitter.
	largeResults = 64 << 10
)

type submission struct {
	outbox  *outbox // nil if it was refused on sight
	data    []byte
	done    func([]byte, error)
	control bool // it is for the replicator, not the host
	state   submissionState
}

type submissionState uint8

const (
	queued submissionState = iota
	withdrawn
	taken
)

func (s *submission) size() int { return len(s.data) + commandOverhead }

func (s *submission) finish(result []byte, err error) {
	done := s.done
	s.data, s.done = nil, nil
	if done != nil {
		done(result, err)
	}
}

// Withdraw implements [quorum.Submission].
func (s *submission) Withdraw() bool {
	o := s.outbox
	if o == nil {
		return false
	}
	o.mu.Lock()
	defer o.mu.Unlock()
	if s.state != queued {
		return s.state == withdrawn
	}
	o.queuedBytes -= s.size()
	o.noticed = o.noticed && o.queuedBytes > 0
	s.state, s.data, s.done = withdrawn, nil, nil
	if o.withdrawn++; 2*o.withdrawn > len(o.queue) {
		o.queue = slices.DeleteFunc(o.queue, func(s *submission) bool { return s.state == withdrawn })
		o.withdrawn = 0
	}
	return true
}

// An outbox holds what this node has submitted to a group. Commands wait in the
// queue until there is a leader to send them to. They then form numbered batches,
// which are sent again and again until their outcomes are known.
type outbox struct {
	group *group

	mu          sync.Mutex
	queue       []*submission
	queuedBytes int
	withdrawn   int   // of those in the queue
	noticed     bool  // the loop will look at the queue without being told
	closed      error // why nothing more is taken

	// flightMu is apart from mu so that Submit does not wait for a batch to be encoded.
	flightMu sync.Mutex
	flights  []*flight
	acked    uint64 // the batch before flights[0]
	release  bool   // an empty batch is due, to let the group forget large results
}

type flight struct {
	commands []*submission
	size     int
	results  []result // those that have arrived
}

func (o *outbox) add(s *submission) {
	full := o.group.node.limits.batch
	o.mu.Lock()
	if err := o.closed; err != nil {
		o.mu.Unlock()
		s.finish(nil, err)
		return
	}
	s.outbox = o
	o.queue = append(o.queue, s)
	tell := !o.noticed || o.queuedBytes < full && o.queuedBytes+s.size() >= full
	o.noticed, o.queuedBytes = true, o.queuedBytes+s.size()
	o.mu.Unlock()
	if tell {
		o.group.node.loop.post(o.group.touch)
	}
}

// pending returns the number of the last batch that is done, the bytes in flight,
// and whether anything is in flight or waiting.
func (o *outbox) pending() (acked uint64, size int, busy bool) {
	o.flightMu.Lock()
	defer o.flightMu.Unlock()
	for _, f := range o.flights {
		size += f.size
	}
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.acked, size, len(o.flights) > 0 || len(o.queue) > 0
}

// encode appends the first unfinished batch after the given one to dst, forming it if
// need be, and returns its number. It returns zero if there is nothing to send now.
func (o *outbox) encode(dst []byte, head batch, after uint64) ([]byte, uint64) {
	o.flightMu.Lock()
	defer o.flightMu.Unlock()
	head.acked, head.seq = o.acked, max(after, o.acked)+1
	i := int(head.seq - o.acked - 1)
	if i == len(o.flights) && !o.board() {
		return dst, 0
	}
	f := o.flights[i]
	return head.append(slices.Grow(dst, f.size+len(head.name)+64), f.commands), head.seq
}

// board moves commands from the queue to a new batch.
func (o *outbox) board() bool {
	full := o.group.node.limits.batch
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.queuedBytes == 0 && !o.release || o.closed != nil {
		o.noticed = false
		return false
	}
	if len(o.flights) >= maxBatches || len(o.flights) >= smallBatches && o.queuedBytes < full {
		return false
	}
	f, n := new(flight), 0
	for ; n < len(o.queue) && f.size < full; n++ {
		if s := o.queue[n]; s.state == withdrawn {
			o.withdrawn--
		} else {
			s.state, f.size = taken, f.size+s.size()
		}
	}
	f.commands = slices.DeleteFunc(o.queue[:n:n], func(s *submission) bool { return s.state == withdrawn })
	if o.queue = o.queue[n:]; len(o.queue) == 0 {
		o.queue = nil
	}
	o.queuedBytes -= f.size
	o.flights, o.release = append(o.flights, f), false
	return true
}

// complete takes a part of an outcome, and ignores it unless it is the next one
// expected. It runs on the group's worker.
func (o *outbox) complete(p part) {
	f := o.land(p)
	if f == nil {
		return
	}
	results := f.results
	for i, s := range f.commands {
		switch {
		case len(results) == 0 || results[0].command != uint64(i):
			s.finish(nil, nil)
			continue
		case results[0].tooLarge:
			s.finish(nil, fmt.Errorf("result: %w", quorum.ErrTooLarge))
		default:
			s.finish(results[0].data, nil)
		}
		results = results[1:]
	}
	o.mu.Lock()
	waiting := len(o.queue) > 0
	o.mu.Unlock()
	if waiting || resultBytes(f.results) > largeResults {
		o.group.node.loop.post(o.group.touch)
	}
}

func resultBytes(results []result) (n int) {
	for _, r := range results {
		n += len(r.data)
	}
	return n
}

// land returns the first batch if p finishes it.
func (o *outbox) land(p part) *flight {
	o.flightMu.Lock()
	defer o.flightMu.Unlock()
	if len(o.flights) == 0 || p.seq != o.acked+1 {
		return nil
	}
	f := o.flights[0]
	switch p.skipped {
	case 0:
		f.results = slices.Clip(p.results)
	case uint64(len(f.results)):
		f.results = append(f.results, p.results...)
	default:
		return nil
	}
	if !p.last {
		return nil
	}
	o.flights, o.acked = slices.Delete(o.flights, 0, 1), o.acked+1
	o.release = o.release || resultBytes(f.results) > largeResults
	return f
}

// close fails all that is pending, and all to come. It runs on the group's worker.
func (o *outbox) close(err error) {
	o.flightMu.Lock()
	o.mu.Lock()
	flights, queue := o.flights, o.queue
	o.acked += uint64(len(flights))
	o.flights, o.queue, o.queuedBytes, o.closed = nil, nil, 0, err
	queue = slices.DeleteFunc(queue, func(s *submission) bool { return s.state == withdrawn })
	for _, s := range queue {
		s.state = taken
	}
	o.mu.Unlock()
	o.flightMu.Unlock()
	uncertain := fmt.Errorf("%w; %w", err, quorum.ErrUncertain)
	for _, f := range flights {
		for _, s := range f.commands {
			s.finish(nil, uncertain)
		}
	}
	for _, s := range queue {
		s.finish(nil, err)
	}
}
