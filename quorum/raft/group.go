package raft

import (
	"sync/atomic"

	"github.com/warren/warren/quorum"
)

const (
	// Unanswered batches are sent again after this many ticks, and one more for each
	// resendBytes of them. The wait doubles while there is no progress.
	resendTicks    = 3
	maxResendTicks = 24
	resendBytes    = 2 << 20
	// resignTicks is how often a stopped replica says that it does not lead.
	resignTicks = 20
)

// What a node says of itself in a kindLeader packet.
const (
	leadsNot = iota
	leadsStill
	leadsAnew // and so has forgotten what was submitted to it
)

// A group is this node's dealings with one group, whether or not it has a replica.
type group struct {
	node      *Replicator
	id        quorum.GroupID
	worker    worker // runs the state machine and the submissions' callbacks
	outbox    outbox
	placement atomic.Pointer[placement]
	leader    atomic.Uint64 // the node that is thought to lead, or zero
	touch     func()        // on the loop: has the group looked at in this turn

	// These belong to Topology's worker.
	destroyed bool
	seated    bool // it has had a state machine
	seat      uint64
	machine   *machine

	// These belong to the loop.
	placed    *placement // nil before the loop has heard of the group, and after its end
	replica   *replica
	dirty     bool
	awake     bool
	sent      uint64 // the last batch that the leader has been sent
	remote    bool   // those batches asked for their outcomes
	asked     bool   // the members have been asked who leads, in this tick
	acked     uint64 // the outbox's progress at the last tick
	stalled   int    // ticks without progress
	patience  int
	resigning int
}

func newGroup(n *Replicator, id quorum.GroupID, p *placement) *group {
	g := &group{node: n, id: id}
	g.worker.wg, g.outbox.group = &n.wg, g
	g.touch = func() { n.loop.touch(g) }
	g.placement.Store(p)
	return g
}

// setLeader has everything that is unanswered sent to a new leader.
func (g *group) setLeader(node uint64) {
	g.leader.Store(node)
	g.sent, g.stalled, g.patience, g.asked = 0, 0, resendTicks, false
	g.touch()
}

// hearsOutcomes reports whether this node can count on its replica to apply what it submits.
func (g *group) hearsOutcomes() bool {
	r := g.replica
	return r != nil && r.config.isVoter(r.seat) && g.placed.isMember(r.seat)
}

// forward sends the leader what the outbox has for it.
func (g *group) forward() {
	n, leader := g.node, g.leader.Load()
	if leader == 0 {
		g.ask()
		return
	}
	if remote := !g.hearsOutcomes(); remote != g.remote {
		g.remote, g.sent = remote, 0
	}
	head := batch{name: n.loop.name, node: n.id.Load(), incarnation: n.incarnation.Load(), remote: g.remote}
	if leader != head.node {
		for to := n.link.up(leader); to != nil; {
			data, seq := g.outbox.encode(nil, head, g.sent)
			if seq == 0 {
				return
			}
			g.sent = seq
			n.loop.send(to, packet{to.begin(kindSubmit, uint64(g.id)), data})
		}
		return
	}
	for g.replica != nil && g.replica.takesProposals() {
		data, seq := g.outbox.encode(n.loop.scratch[:0], head, g.sent)
		if seq == 0 {
			return
		}
		g.sent = seq
		g.replica.propose(data) // Raft copies it.
		n.loop.keepScratch(data)
	}
}

func (g *group) ask() {
	if _, _, busy := g.outbox.pending(); !busy || g.asked {
		return
	}
	g.asked = true
	for _, s := range g.placed.seats() {
		g.tell(s.node, kindAsk)
	}
}

// tell sends a short packet about the group to a node, if that is up.
func (g *group) tell(node, kind uint64, fields ...uint64) {
	if to := g.node.link.up(node); to != nil {
		g.node.loop.send(to, packet{head: appendUints(to.begin(kind, uint64(g.id)), fields...)})
	}
}

func (g *group) announce(leads uint64) {
	for node := range *g.node.link.views.Load() {
		g.tell(node, kindLeader, leads)
	}
}

func (g *group) leads() bool { return g.replica != nil && g.replica.leadership != nil }

// heardLeader takes a node's word on whether it leads.
func (g *group) heardLeader(node, leads uint64) {
	switch known := g.leader.Load(); {
	case leads == leadsNot:
		g.lostLeader(node)
	case g.leads():
	case known == 0 || leads == leadsAnew && (known == node || !g.hearsOutcomes()):
		g.setLeader(node)
	}
}

func (g *group) lostLeader(node uint64) {
	if g.leader.Load() == node {
		g.setLeader(0)
	}
	if g.replica != nil {
		g.replica.lostLeader(node)
	}
}

// tick reports whether the group needs more ticks.
func (g *group) tick() bool {
	acked, size, busy := g.outbox.pending()
	g.asked = false
	if g.stalled++; acked != g.acked || !busy {
		g.acked, g.stalled, g.patience = acked, 0, resendTicks
	} else if g.stalled > g.patience+size/resendBytes {
		g.sent, g.stalled, g.patience = 0, 0, min(2*max(g.patience, 1), maxResendTicks)
	}
	if g.resigning > 0 {
		g.resigning--
		g.announce(leadsNot)
	}
	if g.replica != nil && g.replica.tick() {
		busy = true
	}
	return busy || g.resigning > 0
}

// sendOutcome answers a submitter that has no replica. It may be called off the loop.
func (g *group) sendOutcome(node, incarnation uint64, o outcome) {
	to := g.node.link.up(node)
	if to == nil || to.incarnation != incarnation {
		return
	}
	for p := range o.parts(g.node.limits.block) {
		head := p.append(to.begin(kindResults, uint64(g.id), p.skipped, bit(p.last)))
		g.node.link.transport.send(to.address, laneRaft, packet{head: head})
	}
}
