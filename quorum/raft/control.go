package raft

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	etcd "go.etcd.io/raft/v3"
	"go.etcd.io/raft/v3/tracker"
	"golang.org/x/sync/errgroup"

	"github.com/warren/warren/quorum"
)

// The replicator's own commands to Topology.
const (
	controlBarrier = iota
	controlSettle
	controlMove
	controlAdd
	controlRemove
)

// strandedTicks is how long a barrier waits for a node that hears no leader.
const strandedTicks = 2 * silenceTicks

func addCommand(n nodeInfo, replaces uint64) []byte {
	return appendUints(n.append(appendUints(nil, controlAdd)), replaces)
}

func (d *directory) control(command []byte) error {
	in := &decoder{b: command}
	var run func() error
	switch in.uint() {
	case controlBarrier:
		run = func() error { return nil }
	case controlSettle:
		group, epoch := quorum.GroupID(in.uint()), in.uint()
		run = func() error { d.settle(group, epoch); return nil }
	case controlMove:
		group, names := quorum.GroupID(in.uint()), in.strings()
		run = func() error { return d.setMembers(group, names) }
	case controlAdd:
		node, replaces := decodeNodeInfo(in), in.uint()
		run = func() error { return d.add(node, replaces) }
	case controlRemove:
		node, lost := in.uint(), in.bool()
		run = func() error { return d.remove(node, lost) }
	default:
		in.fail()
	}
	if err := in.end(); err != nil {
		return err
	}
	return run()
}

func (d *directory) setMembers(group quorum.GroupID, names []string) error {
	if group == quorum.Topology {
		return errors.New("quorum: Topology's members change through AddNode and RemoveNode")
	}
	if d.groups[group] == nil {
		return errNoGroup(group)
	}
	nodes, err := d.resolve(names)
	if err == nil {
		d.move(group, nodes)
	}
	return err
}

// controlErrors are those that keep their identity in a control command's result.
var controlErrors = []error{quorum.ErrNoGroup, quorum.ErrNoNode}

type controlError struct {
	text string
	kind error
}

func (e controlError) Error() string { return e.text }
func (e controlError) Unwrap() error { return e.kind }

func controlResult(index uint64, err error) []byte {
	if err == nil {
		return appendUints(nil, index)
	}
	kind := slices.IndexFunc(controlErrors, func(kind error) bool { return errors.Is(err, kind) })
	return append(appendUints(nil, index, uint64(kind+1)), err.Error()...)
}

func decodeControlResult(result []byte) (index uint64, err error) {
	d := decoder{b: result}
	if index = d.uint(); len(d.b) == 0 {
		return index, d.end()
	}
	kind, e := d.uint()-1, controlError{text: string(d.rest())}
	if kind < uint64(len(controlErrors)) {
		e.kind = controlErrors[kind]
	}
	return index, e
}

func (n *Replicator) submitControl(command []byte, done func([]byte, error)) *submission {
	s := &submission{data: command, done: done, control: true}
	n.topology.group.outbox.add(s)
	return s
}

// control returns a command's index once this node has applied it.
func (n *Replicator) control(ctx context.Context, command []byte) (uint64, error) {
	if err := cmp.Or(n.Err(), ctx.Err()); err != nil {
		return 0, err
	}
	reply := make(chan response, 1)
	s := n.submitControl(command, func(result []byte, err error) { reply <- response{result, err} })
	select {
	case <-ctx.Done():
		s.Withdraw()
		return 0, ctx.Err()
	case r := <-reply:
		if r.err != nil {
			return 0, r.err
		}
		index, err := decodeControlResult(r.data)
		if err != nil {
			return 0, err
		}
		return index, n.topology.await(ctx, func(applied uint64) bool { return applied >= index })
	}
}

// Barrier implements [quorum.Replicator]. It does not wait long for a node that
// cannot itself reach Topology's leader.
func (n *Replicator) Barrier(ctx context.Context) error {
	index, err := n.control(ctx, appendUints(nil, controlBarrier))
	if err != nil {
		return err
	}
	var others errgroup.Group
	for _, node := range n.topology.roster.Load().nodes {
		if n.link.up(node.id) == nil {
			continue
		}
		others.Go(func() error {
			for {
				_, err := n.calls.call(ctx, node.id, serviceBarrier, appendUints(nil, index))
				if !errors.Is(err, quorum.ErrUnreachable) {
					return cmp.Or(ctx.Err(), n.Err())
				}
				if !n.isUp(node.id) { // Otherwise only a packet was lost.
					return nil
				}
				sleep(ctx, tickInterval/10)
			}
		})
	}
	return others.Wait()
}

func (n *Replicator) serveBarrier(ctx context.Context, d *decoder) error {
	index := d.uint()
	if err := d.end(); err != nil {
		return err
	}
	for stranded := 0; stranded < strandedTicks; stranded++ {
		tick, cancel := context.WithTimeout(ctx, tickInterval)
		err := n.topology.await(tick, func(applied uint64) bool { return applied >= index })
		if cancel(); err == nil || ctx.Err() != nil {
			return err
		}
		if n.topology.group.leader.Load() != 0 {
			stranded = 0
		}
	}
	return nil
}

// SetMembers implements [quorum.Replicator].
func (n *Replicator) SetMembers(ctx context.Context, group quorum.GroupID, members []string) error {
	if _, err := n.control(ctx, appendStrings(appendUints(nil, controlMove, uint64(group)), members)); err != nil {
		return err
	}
	return n.awaitSettled(ctx, group)
}

func (n *Replicator) awaitSettled(ctx context.Context, id quorum.GroupID) error {
	var gone error
	err := n.topology.await(ctx, func(uint64) bool {
		var g *group
		g, gone = n.group(id)
		return gone != nil || g.placement.Load().settled
	})
	return cmp.Or(err, gone)
}

// AddNode implements [quorum.Replicator].
func (n *Replicator) AddNode(ctx context.Context, name, address string) error {
	if err := n.config.validatePeer(name, address); err != nil {
		return fmt.Errorf("raft: %w", err)
	}
	if _, err := n.control(ctx, appendUints(nil, controlBarrier)); err != nil {
		return err
	}
	defer n.link.invite(address)()
	for {
		var replaces, admitted uint64
		if old := n.topology.roster.Load().find(name); old != nil {
			// A node that has just died still seems up, so only an answer will do.
			if _, err := n.calls.call(ctx, old.id, serviceBarrier, appendUints(nil, 0)); err == nil {
				return n.confirmAdded(ctx, old, address)
			}
			replaces, admitted = old.id, old.disk
		}
		// The node that has died may itself have been an applicant a moment ago.
		if applicant, ok := n.link.applicant(name); ok && applicant.disk != admitted && !n.isUp(replaces) {
			if _, err := n.control(ctx, addCommand(applicant, replaces)); err != nil {
				return err
			}
			return n.awaitSettled(ctx, quorum.Topology)
		}
		if sleep(ctx, tickInterval/10); cmp.Or(n.Err(), ctx.Err()) != nil {
			return fmt.Errorf("raft: waiting for a node named %q, with no state, at %s: %w", name, address, cmp.Or(n.Err(), ctx.Err()))
		}
	}
}

// confirmAdded lets AddNode be repeated.
func (n *Replicator) confirmAdded(ctx context.Context, listed *rosterNode, address string) error {
	at := n.config.Peers[n.config.Node]
	if v := (*n.link.views.Load())[listed.id]; v != nil {
		at = v.address
	}
	if listed.leaving {
		return fmt.Errorf("raft: node %q is being removed", listed.name)
	}
	if at != address {
		return fmt.Errorf("raft: a node named %q is already up at %s", listed.name, at)
	}
	return n.awaitSettled(ctx, quorum.Topology)
}

// RemoveNode implements [quorum.Replicator].
func (n *Replicator) RemoveNode(ctx context.Context, name string) error {
	if _, err := n.control(ctx, appendUints(nil, controlBarrier)); err != nil {
		return err
	}
	node := n.topology.roster.Load().find(name)
	if node == nil {
		return errNoNode(name)
	}
	lost, err := n.isLost(ctx, node.id)
	if err == nil {
		_, err = n.control(ctx, appendUints(nil, controlRemove, node.id, bit(lost)))
	}
	if err == nil {
		err = n.topology.await(ctx, func(uint64) bool { return n.topology.roster.Load().get(node.id) == nil })
	}
	if node.id == n.id.Load() && errors.Is(err, errRemoved) {
		return nil
	}
	return err
}

// isLost gives a node that seems down time to show itself, since what only it holds
// is about to be given up, and this node may have just started.
func (n *Replicator) isLost(ctx context.Context, node uint64) (bool, error) {
	for start := time.Now(); !n.isUp(node); {
		if time.Since(start) > silenceTicks*tickInterval {
			return true, nil
		}
		if !sleep(ctx, tickInterval/10) {
			return false, ctx.Err()
		}
	}
	return false, nil
}

// Status implements [quorum.Replicator].
func (n *Replicator) Status(ctx context.Context, group quorum.GroupID) (quorum.Status, error) {
	g, err := n.group(group)
	if err != nil {
		return quorum.Status{}, err
	}
	p := g.placement.Load()
	candidates := []uint64{g.leader.Load()}
	for _, s := range p.seats() {
		candidates = append(candidates, s.node)
	}
	var status quorum.Status
	for _, node := range candidates {
		if node == 0 || status.Leader != "" {
			continue
		}
		answer, _ := n.calls.call(ctx, node, serviceStatus, appendUints(nil, uint64(group))) // Another may answer.
		if err := cmp.Or(n.Err(), ctx.Err()); err != nil {
			return quorum.Status{}, err
		}
		status = decodeStatus(answer)
	}
	if status.Leader == "" {
		for i, s := range p.members {
			status.Members = append(status.Members, quorum.Member{Name: p.names[i], Voter: p.settled, Up: n.isUp(s.node)})
		}
	}
	slices.SortStableFunc(status.Members, func(a, b quorum.Member) int { return cmp.Compare(a.Name, b.Name) })
	return status, nil
}

func decodeStatus(data []byte) quorum.Status {
	d := &decoder{b: data}
	status := quorum.Status{Leader: d.string(), Members: decodeList(d, func(d *decoder) quorum.Member {
		return quorum.Member{Name: d.string(), Voter: d.bool(), Up: d.bool(), Lag: d.uint()}
	})}
	if d.end() != nil {
		return quorum.Status{}
	}
	return status
}

// serveStatus answers with nothing unless this node leads the group.
func (n *Replicator) serveStatus(ctx context.Context, d *decoder) ([]byte, error) {
	group := quorum.GroupID(d.uint())
	if err := d.end(); err != nil {
		return nil, err
	}
	return query(ctx, &n.loop, func() []byte {
		g := n.loop.groups[group]
		if g == nil || !g.leads() {
			return nil
		}
		var members []byte
		r, roster, count := g.replica, n.topology.roster.Load(), uint64(0)
		r.raft.WithProgress(func(id uint64, _ etcd.ProgressType, p tracker.Progress) {
			if node := roster.get(r.nodeOf(id)); node != nil {
				lag := (r.log.last() - min(p.Match, r.log.last())) * bit(id != r.seat)
				members = appendUints(appendBytes(members, node.name), bit(!p.IsLearner), bit(r.isUp(id)), lag)
				count++
			}
		})
		return append(appendUints(appendBytes(nil, n.config.Node), count), members...)
	})
}
