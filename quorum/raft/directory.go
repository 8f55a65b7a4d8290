package raft

import (
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/warren/warren/quorum"
)

// roster lists a cluster's nodes. Its slice is replaced, never changed.
type roster struct {
	nodes  []rosterNode // by ID
	lastID uint64
}

type rosterNode struct {
	nodeInfo
	leaving bool // it stays listed until no group needs it
	lost    bool // it is leaving, and its state is given up
}

// find returns the latest node of a name: one that was replaced may still be listed.
func (r roster) find(name string) *rosterNode {
	for i := len(r.nodes) - 1; i >= 0; i-- {
		if r.nodes[i].name == name {
			return &r.nodes[i]
		}
	}
	return nil
}

func (r roster) get(id uint64) *rosterNode {
	if i := slices.IndexFunc(r.nodes, func(n rosterNode) bool { return n.id == id }); i >= 0 {
		return &r.nodes[i]
	}
	return nil
}

func (r roster) removed(id uint64) bool { return id <= r.lastID && r.get(id) == nil }

// A seat is a replica's place in a group. Its ID is the Raft ID, and is never
// reused: a node that leaves a group and returns has forgotten its votes.
type seat struct{ id, node uint64 }

// placement is where a group should be. It is replaced, never changed. The group's
// leader changes the Raft configuration to match, and then reports it settled.
type placement struct {
	epoch    uint64 // counts changes
	settled  bool
	founders []uint64 // the seats that vote at the start of the log
	members  []seat
	retiring []seat // to be removed; their replicas run until the placement settles
	lastSeat uint64
	names    []string // of members
}

func (p *placement) seats() []seat {
	if len(p.retiring) == 0 {
		return p.members
	}
	return slices.Concat(p.members, p.retiring)
}

// seatOn returns the ID of a node's seat, or zero.
func (p *placement) seatOn(node uint64) uint64 {
	for _, s := range p.seats() {
		if s.node == node {
			return s.id
		}
	}
	return 0
}

func (p *placement) isMember(id uint64) bool {
	return slices.ContainsFunc(p.members, func(s seat) bool { return s.id == id })
}

func (p *placement) memberNodes() []uint64 {
	nodes := make([]uint64, len(p.members))
	for i, s := range p.members {
		nodes[i] = s.node
	}
	return nodes
}

// directory is the replicator's own part of the Topology group's state. Every
// change to it is deterministic.
type directory struct {
	roster roster
	groups map[quorum.GroupID]*placement
	// changed, if set, hears of each new placement, and of nil for a destroyed group.
	changed func(quorum.GroupID, *placement)
}

func newDirectory(founders []nodeInfo) *directory {
	d := &directory{groups: map[quorum.GroupID]*placement{}}
	var ids []uint64
	for _, n := range founders {
		d.roster.nodes, d.roster.lastID = append(d.roster.nodes, rosterNode{nodeInfo: n}), n.id
		ids = append(ids, n.id)
	}
	d.found(quorum.Topology, ids, 0)
	return d
}

func (d *directory) name(p *placement) {
	p.names = make([]string, len(p.members))
	for i, s := range p.members {
		p.names[i] = d.roster.get(s.node).name
	}
}

func (d *directory) set(group quorum.GroupID, p *placement) {
	if p == nil {
		delete(d.groups, group)
	} else {
		d.name(p)
		d.groups[group] = p
	}
	if d.changed != nil {
		d.changed(group, p)
	}
}

// found places an empty group, with seats numbered after lastSeat.
func (d *directory) found(group quorum.GroupID, nodes []uint64, lastSeat uint64) {
	p := &placement{settled: true, lastSeat: lastSeat}
	if old := d.groups[group]; old != nil {
		p.epoch = old.epoch + 1
	}
	for _, node := range nodes {
		p.lastSeat++
		p.members, p.founders = append(p.members, seat{p.lastSeat, node}), append(p.founders, p.lastSeat)
	}
	d.set(group, p)
}

func (d *directory) resolve(names []string) ([]uint64, error) {
	if len(names) == 0 {
		return nil, errors.New("quorum: a group needs a member")
	}
	var nodes []uint64
	for _, name := range names {
		n := d.roster.find(name)
		if n == nil || n.leaving {
			return nil, errNoNode(name)
		}
		if slices.Contains(nodes, n.id) {
			return nil, fmt.Errorf("quorum: member %q is named twice", name)
		}
		nodes = append(nodes, n.id)
	}
	return nodes, nil
}

func (d *directory) create(group quorum.GroupID, members []string) error {
	if d.groups[group] != nil {
		return nil
	}
	nodes, err := d.resolve(members)
	if err == nil {
		d.found(group, nodes, 0)
	}
	return err
}

func (d *directory) destroy(group quorum.GroupID) {
	if group != quorum.Topology && d.groups[group] != nil {
		d.set(group, nil)
		d.finishDepartures()
	}
}

// move gives a group new members. Nodes that stay keep their seats.
func (d *directory) move(group quorum.GroupID, nodes []uint64) {
	old := d.groups[group]
	if slices.Equal(nodes, old.memberNodes()) {
		return
	}
	if !slices.ContainsFunc(old.seats(), func(s seat) bool { return !d.roster.get(s.node).lost }) {
		d.found(group, nodes, old.lastSeat)
		return
	}
	p := &placement{epoch: old.epoch + 1, founders: old.founders, lastSeat: old.lastSeat}
	for _, node := range nodes {
		id := old.seatOn(node)
		if id == 0 {
			p.lastSeat++
			id = p.lastSeat
		}
		p.members = append(p.members, seat{id, node})
	}
	for _, s := range old.seats() {
		if !p.isMember(s.id) {
			p.retiring = append(p.retiring, s)
		}
	}
	d.set(group, p)
}

func (d *directory) settle(group quorum.GroupID, epoch uint64) {
	if old := d.groups[group]; old != nil && old.epoch == epoch && !old.settled {
		p := *old
		p.settled, p.retiring = true, nil
		d.set(group, &p)
		d.finishDepartures()
	}
}

// add admits a node, in place of the one with the ID replaces if that is not zero.
func (d *directory) add(n nodeInfo, replaces uint64) error {
	switch old := d.roster.find(n.name); {
	case old != nil && old.disk == n.disk:
		return nil
	case old != nil && old.id != replaces, old == nil && replaces != 0:
		return fmt.Errorf("quorum: node %q has changed meanwhile", n.name)
	}
	d.roster.lastID++
	n.id = d.roster.lastID
	d.roster.nodes = append(slices.Clone(d.roster.nodes), rosterNode{nodeInfo: n})
	d.move(quorum.Topology, append(d.groups[quorum.Topology].memberNodes(), n.id))
	if replaces != 0 {
		d.evict(replaces, true, func([]uint64) uint64 { return n.id })
	}
	return nil
}

func (d *directory) remove(id uint64, lost bool) error {
	if d.roster.get(id) == nil {
		return nil
	}
	load := map[uint64]int{}
	for _, p := range d.groups {
		for _, s := range p.members {
			load[s.node]++
		}
	}
	leastLoaded := func(taken []uint64) (best uint64) {
		for _, n := range d.roster.nodes {
			if !n.leaving && !slices.Contains(taken, n.id) && (best == 0 || load[n.id] < load[best]) {
				best = n.id
			}
		}
		load[best]++
		return best
	}
	if leastLoaded([]uint64{id}) == 0 {
		return errors.New("quorum: cannot remove the last node")
	}
	d.evict(id, lost, leastLoaded)
	return nil
}

// evict marks a node as leaving, and gives each of its seats to the node that
// successor names, given the group's members, or to nobody if that is zero.
func (d *directory) evict(id uint64, lost bool, successor func(members []uint64) uint64) {
	d.roster.nodes = slices.Clone(d.roster.nodes)
	n := d.roster.get(id)
	n.leaving, n.lost = true, n.lost || lost
	for _, group := range slices.Sorted(maps.Keys(d.groups)) {
		nodes := d.groups[group].memberNodes()
		if i := slices.Index(nodes, id); i >= 0 && group != quorum.Topology {
			if nodes[i] = successor(nodes); nodes[i] == 0 {
				nodes = slices.Delete(nodes, i, i+1)
			}
			d.move(group, nodes)
		}
	}
	d.finishDepartures()
}

// finishDepartures takes a leaving node out of Topology once it has no other seat,
// since until then it must learn of placements, and then out of the roster.
func (d *directory) finishDepartures() {
	for _, n := range d.roster.nodes {
		if !n.leaving {
			continue
		}
		seated := d.seated(n.id)
		if topology := d.groups[quorum.Topology]; topology.seatOn(n.id) == 0 {
			if !seated {
				d.roster.nodes = slices.DeleteFunc(slices.Clone(d.roster.nodes), func(m rosterNode) bool { return m.id == n.id })
			}
		} else if n.lost || !seated {
			d.move(quorum.Topology, slices.DeleteFunc(topology.memberNodes(), func(id uint64) bool { return id == n.id }))
		}
	}
}

func (d *directory) seated(node uint64) bool {
	for group, p := range d.groups {
		if group != quorum.Topology && p.seatOn(node) != 0 {
			return true
		}
	}
	return false
}

func (d *directory) append(b []byte) []byte {
	b = appendUints(b, d.roster.lastID, uint64(len(d.roster.nodes)))
	for _, n := range d.roster.nodes {
		b = appendUints(n.append(b), bit(n.leaving), bit(n.lost))
	}
	b = appendUints(b, uint64(len(d.groups)))
	for group, p := range d.groups {
		b = appendList(appendUints(b, uint64(group), p.epoch, bit(p.settled), p.lastSeat), p.founders)
		for _, seats := range [][]seat{p.members, p.retiring} {
			b = appendUints(b, uint64(len(seats)))
			for _, s := range seats {
				b = appendUints(b, s.id, s.node)
			}
		}
	}
	return b
}

func decodeDirectory(data []byte) (*directory, error) {
	in, d := &decoder{b: data}, &directory{groups: map[quorum.GroupID]*placement{}}
	d.roster.lastID = in.uint()
	d.roster.nodes = decodeList(in, func(in *decoder) rosterNode {
		return rosterNode{decodeNodeInfo(in), in.bool(), in.bool()}
	})
	decodeSeat := func(in *decoder) seat {
		s := seat{in.uint(), in.uint()}
		if d.roster.get(s.node) == nil {
			in.fail()
		}
		return s
	}
	for n := in.count(); n > 0 && !in.bad; n-- {
		group := quorum.GroupID(in.uint())
		p := &placement{
			epoch: in.uint(), settled: in.bool(), lastSeat: in.uint(), founders: in.list(),
			members: decodeList(in, decodeSeat), retiring: decodeList(in, decodeSeat),
		}
		if len(p.members) == 0 || in.bad {
			return nil, errMalformed
		}
		d.set(group, p)
	}
	if d.groups[quorum.Topology] == nil {
		return nil, errMalformed
	}
	return d, in.end()
}
