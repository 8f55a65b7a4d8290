package raft

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"sync/atomic"

	"github.com/warren/warren/quorum"
)

// topology keeps the directory, and makes the node follow it. Its plain fields belong
// to the Topology group's worker.
type topology struct {
	node     *Replicator
	group    *group
	replayed chan struct{} // closed when what was stored has been applied

	applying atomic.Bool
	roster   atomic.Pointer[roster]
	progress atomic.Pointer[progress]

	directory *directory
	touched   []*group // since the last publish
	replayTo  uint64   // placements before this index are history, and start no replicas
	live      bool
	announced *roster
}

// progress is how far Topology has been applied here.
type progress struct {
	index      uint64
	superseded chan struct{}
}

func (t *topology) init(n *Replicator) {
	t.node, t.replayed = n, make(chan struct{})
	t.group = newGroup(n, quorum.Topology, &placement{})
	n.groups[quorum.Topology] = t.group
	t.roster.Store(&roster{})
	t.progress.Store(&progress{superseded: make(chan struct{})})
}

func (t *topology) open() error {
	state, err := t.node.host.Open(quorum.Topology)
	if err == nil {
		t.group.machine = newMachine(t.group, state)
		t.group.machine.topology = t
	}
	return err
}

// begin sets the directory as it was when the cluster was founded.
func (t *topology) begin(founded *directory, replayTo uint64) {
	t.replayTo = replayTo
	t.replace(founded)
	t.publish(firstIndex)
}

func (t *topology) replace(d *directory) {
	old := t.directory
	t.directory, d.changed = d, t.placed
	t.storeRoster()
	for id, p := range d.groups {
		t.placed(id, p)
	}
	if old != nil {
		for id := range old.groups {
			if d.groups[id] == nil {
				t.placed(id, nil)
			}
		}
	}
}

// placed makes a change to the directory visible to Submit and Placement at once.
func (t *topology) placed(id quorum.GroupID, p *placement) {
	n := t.node
	n.groupsMu.Lock()
	defer n.groupsMu.Unlock()
	g := n.groups[id]
	switch {
	case p == nil:
		g.destroyed = true
		delete(n.groups, id)
	case g == nil:
		g = newGroup(n, id, p)
		n.groups[id] = g
	default:
		g.placement.Store(p)
	}
	t.touched = append(t.touched, g)
}

func (t *topology) apply(command quorum.Command, control bool, index uint64) ([]byte, error) {
	if control {
		return controlResult(index, t.directory.control(command.Data)), nil
	}
	t.applying.Store(true)
	defer t.applying.Store(false)
	return t.group.machine.state.Apply(command)
}

func (t *topology) storeRoster() {
	if now := t.directory.roster; !slices.Equal(now.nodes, t.roster.Load().nodes) {
		t.roster.Store(&now)
	}
}

// publish starts and stops replicas to match the directory, which has reached index.
func (t *topology) publish(index uint64) {
	n := t.node
	if index < t.replayTo || n.ctx.Err() != nil {
		return
	}
	t.storeRoster()
	if roster := t.roster.Load(); roster != t.announced {
		t.announced = roster
		n.link.setRoster(*roster)
		n.nodesChanged()
		if roster.removed(n.id.Load()) {
			n.stop(errRemoved)
		}
	}
	for _, g := range t.touched {
		t.follow(g)
	}
	t.touched = nil
	if !t.live {
		t.live = true
		n.loop.post(n.loop.dropStrayLogs)
		close(t.replayed)
	}
	close(t.progress.Swap(&progress{index, make(chan struct{})}).superseded)
}

// follow opens or closes a group's state machine, and tells the loop.
func (t *topology) follow(g *group) {
	n, p := t.node, g.placement.Load()
	var (
		seat   uint64
		opened *machine
	)
	if g.destroyed {
		p = nil
		g.worker.do(func() { g.outbox.close(errNoGroup(g.id)) })
	} else {
		seat = p.seatOn(n.id.Load())
	}
	if g != t.group && seat != g.seat {
		if old := g.machine; old != nil {
			old.cancel()
			g.worker.do(old.close)
		}
		if seat != 0 {
			opened = t.openMachine(g)
		}
		g.seat, g.machine = seat, opened
	}
	n.loop.post(func() { n.loop.place(g, p, seat, opened) })
}

func (t *topology) openMachine(g *group) *machine {
	if g.seated {
		g.worker.wait() // for the previous one to close
	}
	g.seated = true
	state, err := t.node.host.Open(g.id)
	if err != nil {
		t.node.log.Error("a replica has stopped until the node restarts", "group", g.id, "error", fmt.Errorf("opening it: %w", err))
		return nil
	}
	return newMachine(g, state)
}

// await returns once cond holds. It is tried again whenever Topology moves on.
func (t *topology) await(ctx context.Context, cond func(index uint64) bool) error {
	for {
		at := t.progress.Load()
		if cond(at.index) {
			return nil
		}
		select {
		case <-at.superseded:
		case <-ctx.Done():
			return ctx.Err()
		case <-t.node.ctx.Done():
			return t.node.Err()
		}
	}
}

// close fails what is pending and closes the state machines, Topology's last. The
// node has stopped, and its loop has ended.
func (t *topology) close() {
	n := t.node
	t.group.worker.wait()
	end := func(g *group) {
		g.worker.do(func() {
			g.outbox.close(n.Err())
			if g.machine != nil {
				g.machine.close()
			}
		})
	}
	groups := slices.AppendSeq(t.touched, maps.Values(n.groups))
	for _, g := range groups {
		if g != t.group {
			end(g)
		}
	}
	n.wg.Wait()
	end(t.group)
}
