package raft

import (
	"bufio"
	"cmp"
	"context"
	"encoding/binary"
	"fmt"
	"io"
	"math"
	"slices"
	"time"

	pb "go.etcd.io/raft/v3/raftpb"

	"github.com/warren/warren/quorum"
)

// A machine wraps the host's state machine with what makes each batch take effect
// once. Its methods run on the group's worker.
type machine struct {
	group    *group
	topology *topology // nil in other groups
	ctx      context.Context
	cancel   context.CancelFunc  // may be called from anywhere, to cut work short
	state    quorum.StateMachine // nil once closed
	leading  bool
	stopSave func() // ends the writing of a snapshot, and waits for its release

	// These are replicated.
	time     int64
	sessions map[string]*session // by node name
}

// A session is how far a group has got with one node's batches.
type session struct {
	name              string
	node, incarnation uint64
	seq               uint64
	outcomes          []outcome // that the node may not have yet
}

func newMachine(g *group, state quorum.StateMachine) *machine {
	m := &machine{group: g, state: state, time: math.MinInt64, sessions: map[string]*session{}}
	m.ctx, m.cancel = context.WithCancel(g.node.ctx)
	return m
}

func (m *machine) stopped() bool { return m.ctx.Err() != nil }

func (m *machine) close() {
	m.cancel()
	if m.state != nil {
		m.awaitSave()
		if m.leading {
			m.state.Lead(false)
		}
		m.state.Close()
		m.state, m.sessions = nil, nil
	}
}

func (m *machine) fail(err error) {
	g := m.group
	switch {
	case m.stopped():
	case m.topology != nil:
		g.node.stop(err)
	default:
		g.node.log.Error("a replica has stopped until the node restarts", "group", g.id, "error", err)
		m.close()
		g.node.loop.post(func() {
			if g.replica != nil && g.replica.machine == m {
				g.replica.fail(err)
			}
		})
	}
}

func (m *machine) lead(leading bool) {
	if !m.stopped() && leading != m.leading {
		m.leading = leading
		m.state.Lead(leading)
	}
}

func (m *machine) isLocal(s *session) bool {
	return s.node == m.group.node.id.Load() && s.incarnation == m.group.node.incarnation.Load()
}

// apply calls applied, with the state's size, unless the machine stops.
func (m *machine) apply(entries []*pb.Entry, leading bool, applied func(size int64)) {
	var local []outcome
	for _, e := range entries {
		if m.stopped() {
			return
		}
		if e.GetType() != pb.EntryNormal || len(e.GetData()) == 0 {
			continue
		}
		b := decodeBatch(e.GetData())
		s, err := m.applyBatch(b, e.GetIndex())
		if err != nil {
			m.fail(err)
			return
		}
		switch o, known := s.outcome(b.node, b.incarnation, b.seq); {
		case !known:
		case m.isLocal(s):
			local = append(local, o)
		case b.remote && leading:
			m.group.sendOutcome(b.node, b.incarnation, o)
		}
	}
	m.advanced(entries[len(entries)-1].GetIndex(), local, applied)
}

func (m *machine) advanced(index uint64, local []outcome, applied func(size int64)) {
	if m.topology != nil {
		m.topology.publish(index)
	}
	for _, o := range local {
		m.group.outbox.complete(part{outcome: o, last: true})
	}
	applied(m.state.Size())
}

// applyBatch does nothing unless the batch is the next of its node's latest incarnation.
func (m *machine) applyBatch(b batch, index uint64) (*session, error) {
	s := m.sessions[string(b.name)]
	if s == nil || cmp.Or(cmp.Compare(b.node, s.node), cmp.Compare(b.incarnation, s.incarnation)) > 0 {
		s = &session{name: string(b.name), node: b.node, incarnation: b.incarnation}
		m.sessions[s.name] = s
	}
	// A group that has started again empty takes up where the submitter says it was.
	if b.node != s.node || b.incarnation != s.incarnation || b.seq != max(s.seq, b.acked)+1 {
		return s, nil
	}
	m.time = max(m.time, b.time)
	command := quorum.Command{Time: time.Unix(0, m.time), Node: s.name, Incarnation: s.incarnation}
	o, i := outcome{seq: b.seq}, 0
	for data, control := range b.all() {
		var err error
		r := result{command: uint64(i)}
		if command.Data = data; m.topology != nil {
			r.data, err = m.topology.apply(command, control, index)
		} else if !control {
			r.data, err = m.state.Apply(command)
		}
		if err != nil {
			return nil, fmt.Errorf("applying a command: %w", err)
		}
		if len(r.data) > quorum.MaxSize {
			r.data, r.tooLarge = nil, true
		}
		if len(r.data) > 0 || r.tooLarge {
			if o.results == nil {
				o.results = make([]result, 0, b.count-i)
			}
			o.results = append(o.results, r)
		}
		i++
	}
	s.seq = b.seq
	s.outcomes = append(slices.DeleteFunc(s.outcomes, func(o outcome) bool { return o.seq <= b.acked }), o)
	return s, nil
}

func (s *session) outcome(node, incarnation, seq uint64) (outcome, bool) {
	if s != nil && s.node == node && s.incarnation == incarnation {
		for _, o := range s.outcomes {
			if o.seq == seq {
				return o, true
			}
		}
	}
	return outcome{}, false
}

// repeatOutcome answers a batch that was sent again, if it has been applied.
func (m *machine) repeatOutcome(name string, node, incarnation, seq uint64) {
	if o, known := m.sessions[name].outcome(node, incarnation, seq); known {
		m.group.sendOutcome(node, incarnation, o)
	}
}

// header is what a snapshot holds before the host's state.
func (m *machine) header() []byte {
	b := appendUints(nil, uint64(m.time), uint64(len(m.sessions)))
	for _, s := range m.sessions {
		b = appendUints(appendBytes(b, s.name), s.node, s.incarnation, s.seq, uint64(len(s.outcomes)))
		for _, o := range s.outcomes {
			b = o.append(b)
		}
	}
	if m.topology != nil {
		b = m.topology.directory.append(b)
	}
	return appendBytes(nil, b)
}

func (m *machine) restoreHeader(r *bufio.Reader) error {
	size, err := binary.ReadUvarint(r)
	if err != nil {
		return err
	}
	header, err := readSized(r, int(min(size, math.MaxInt)))
	if err != nil {
		return err
	}
	d := &decoder{b: header}
	m.time = int64(d.uint())
	clear(m.sessions)
	for _, s := range decodeList(d, func(d *decoder) *session {
		return &session{d.string(), d.uint(), d.uint(), d.uint(), decodeList(d, decodeOutcome)}
	}) {
		m.sessions[s.name] = s
	}
	if m.topology == nil || d.bad {
		return d.end()
	}
	restored, err := decodeDirectory(d.rest())
	if err == nil {
		m.topology.replace(restored)
	}
	return err
}

func (m *machine) restore(s *snapshot, applied func(size int64)) {
	if m.stopped() {
		return
	}
	m.awaitSave()
	r := bufio.NewReader(&blockReader{ctx: m.ctx, disk: &m.group.node.disk, blocks: s.blocks})
	err := m.restoreHeader(r)
	if err == nil {
		err = m.state.Restore(r)
	}
	if err != nil {
		m.fail(fmt.Errorf("restoring a snapshot: %w", err))
		return
	}
	var local []outcome
	if own := m.sessions[m.group.node.config.Node]; own != nil && m.isLocal(own) {
		local = own.outcomes
	}
	m.advanced(s.index, local, applied)
}

// save captures the state and fills s with it in the background. It then calls saved,
// from any goroutine, unless the machine has stopped.
func (m *machine) save(s *snapshot, w *blockWriter, saved func(error)) {
	if m.stopped() {
		return
	}
	m.awaitSave()
	captured, err := m.state.Snapshot()
	if err != nil {
		saved(err)
		return
	}
	s.estimate = m.state.Size()
	header, released := m.header(), make(chan struct{})
	ctx, cancel := context.WithCancel(m.ctx)
	m.stopSave = func() {
		cancel()
		<-released
	}
	m.group.node.wg.Go(func() {
		defer cancel()
		err := w.fill(ctx, s, func(w io.Writer) error {
			if _, err := w.Write(header); err != nil {
				return err
			}
			return captured.Write(w)
		})
		captured.Release()
		close(released)
		saved(err)
	})
}

func (m *machine) awaitSave() {
	if m.stopSave != nil {
		m.stopSave()
		m.stopSave = nil
	}
}
