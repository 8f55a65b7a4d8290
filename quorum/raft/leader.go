package raft

import (
	"time"

	etcd "go.etcd.io/raft/v3"
	pb "go.etcd.io/raft/v3/raftpb"
	"go.etcd.io/raft/v3/tracker"
)

const (
	// transferTicks is how long commands are held up for a hand-over that does not happen.
	transferTicks = 5
	// A group goes back to its first member once that has been up for this long.
	returnDelay = 10 * time.Second
)

// leadership is what a replica keeps for one term as leader.
type leadership struct {
	term        uint64
	established bool              // it has applied an entry of this term
	proposed    map[uint64]cursor // by node
	applied     map[uint64]uint64 // by seat, as last reported
	recent      uint64            // the commit index at the last tick
	change      uint64            // the index of its last change of configuration
	settled     uint64            // the epoch that has been reported to Topology
	transfer    int               // ticks left for a hand-over
	since       time.Time         // of the election, or of the last hand-over that failed
	serving     int               // ticks left for followers to ask for more of the snapshot
}

// cursor is the last batch that a leader has taken from a node.
type cursor struct{ incarnation, seq uint64 }

func newLeadership(term uint64) *leadership {
	return &leadership{term: term, proposed: map[uint64]cursor{}, applied: map[uint64]uint64{}, since: time.Now()}
}

func (r *replica) takesProposals() bool { return r.leadership != nil && r.leadership.transfer == 0 }

// propose appends a batch to the log if it is the next from its node. The state
// machine would drop any other; dropping it here saves replicating it.
func (r *replica) propose(data []byte) {
	defer r.survive()
	b, g := decodeBatch(data), r.group
	at := r.leadership.proposed[b.node]
	if at.incarnation != b.incarnation {
		at = cursor{incarnation: b.incarnation}
	}
	switch {
	case b.seq == max(at.seq, b.acked)+1:
		stamp(data, r.loop.node.host.Now().UnixNano())
		if r.raft.Propose(data) == nil {
			r.leadership.proposed[b.node] = cursor{b.incarnation, b.seq}
		}
		g.touch()
	case b.seq <= at.seq && b.remote:
		name, node, incarnation, seq := string(b.name), b.node, b.incarnation, b.seq
		g.worker.do(func() { r.machine.repeatOutcome(name, node, incarnation, seq) })
	}
}

// checkQuorum steps down, and reports false, if most voters are on nodes that are down.
func (r *replica) checkQuorum() bool {
	if r.majorityUp(r.config.voters) {
		return true
	}
	for range 2 { // The first check forgets who has answered lately.
		r.step(&pb.Message{Type: pb.MsgCheckQuorum.Enum(), From: new(etcd.LocalApplyThread)})
	}
	return false
}

// followers visits the progress of the other replicas whose nodes are up.
func (r *replica) followers(visit func(id uint64, p tracker.Progress)) {
	r.raft.WithProgress(func(id uint64, _ etcd.ProgressType, p tracker.Progress) {
		if id != r.seat && r.isUp(id) {
			visit(id, p)
		}
	})
}

// tickLeader sends heartbeats until every follower that is up has applied the whole log.
func (r *replica) tickLeader() (busy bool) {
	if !r.checkQuorum() {
		return true
	}
	ld, last := r.leadership, r.log.last()
	behind := r.log.commit < last
	r.followers(func(id uint64, p tracker.Progress) { behind = behind || p.Match < last || ld.applied[id] < last })
	if behind {
		r.raft.Tick()
	}
	if ld.transfer > 0 {
		if ld.transfer--; ld.transfer == 0 {
			r.raft.TransferLeader(r.seat) // That calls it off.
			ld.since = time.Now()
			r.group.announce(leadsAnew)
		}
	}
	r.tickServing()
	r.reconfigure()
	returning := r.returnLeadership()
	ld.recent = r.log.commit
	return behind || returning || ld.transfer > 0 || ld.serving > 0 || !r.group.placed.settled
}

// caughtUp reports whether a follower has applied all that was committed a tick ago.
func (r *replica) caughtUp(id uint64) bool {
	applied, heard := r.leadership.applied[id]
	return heard && r.leadership.recent > 0 && applied >= r.leadership.recent && r.isUp(id)
}

// canSucceed reports whether a member is fit to be handed the group.
func (r *replica) canSucceed(s seat) bool {
	v := r.loop.node.link.up(s.node)
	return v != nil && !v.draining && r.config.isVoter(s.id)
}

func (r *replica) transferTo(id uint64) {
	r.leadership.transfer = transferTicks
	r.raft.TransferLeader(id)
	r.group.touch()
}

// handOver starts to pass the group to the member that is furthest on, and reports
// false if there is none.
func (r *replica) handOver() bool {
	defer r.survive()
	ld := r.leadership
	if ld.transfer > 0 {
		return true
	}
	var best uint64
	for _, s := range r.group.placed.members {
		if r.canSucceed(s) && (best == 0 || !r.caughtUp(best) && ld.applied[s.id] > ld.applied[best]) {
			best = s.id
		}
	}
	if best != 0 {
		r.transferTo(best)
	}
	return best != 0
}

// returnLeadership keeps leaders spread as they were placed, and reports whether the
// group has yet to go back to its first member.
func (r *replica) returnLeadership() bool {
	ld, first := r.leadership, r.group.placed.members[0]
	v := r.loop.node.link.up(first.node)
	if v == nil || !r.canSucceed(first) {
		return false
	}
	if ld.transfer == 0 && r.caughtUp(first.id) && min(time.Since(v.since), time.Since(ld.since)) >= returnDelay {
		r.transferTo(first.id)
	}
	return true
}
