package raft

import (
	"maps"
	"slices"
	"time"

	"github.com/cespare/xxhash/v2"
)

// nodeInfo is a node as the cluster knows it. A node that loses its disk comes
// back with another disk number, and can only be admitted under a new ID, so
// nothing that it once promised is taken as said by it.
type nodeInfo struct {
	id       uint64 // given on admission, never reused
	name     string
	address  string
	disk     uint64 // drawn at random by a node that starts with no state
	volatile bool   // it has no disk to keep
}

func (n nodeInfo) append(b []byte) []byte {
	b = appendBytes(appendBytes(appendUints(b, n.id), n.name), n.address)
	return appendUints(b, n.disk, bit(n.volatile))
}

func decodeNodeInfo(d *decoder) nodeInfo {
	n := nodeInfo{d.uint(), d.string(), d.string(), d.uint(), d.bool()}
	if n.name == "" || len(n.name) > maxName || n.address == "" {
		d.fail()
	}
	return n
}

// identity is what a node stores about itself.
type identity struct {
	nodeInfo
	incarnation uint64
	cluster     uint64     // zero until the node is admitted
	founders    []nodeInfo // the cluster's first nodes, numbered from 1
}

func (i identity) append(b []byte) []byte {
	b = appendUints(i.nodeInfo.append(b), i.incarnation, i.cluster, uint64(len(i.founders)))
	for _, n := range i.founders {
		b = n.append(b)
	}
	return b
}

func decodeIdentity(d *decoder) identity {
	i := identity{decodeNodeInfo(d), d.uint(), d.uint(), decodeList(d, decodeNodeInfo)}
	for k, n := range i.founders {
		if n.id != uint64(k+1) {
			d.fail()
		}
	}
	return i
}

// admission is the part of a link that deals with nodes outside a cluster.
//
// A new cluster is founded by the first of Config.Peers by name, once it has heard
// from all the others that they have no cluster either. A majority would not do: a
// wiped node and one that had never started could then found a second cluster.
type admission struct {
	founders  uint64              // hash of the names in Config.Peers
	strangers map[string]stranger // by name
	invited   map[string]int      // addresses that AddNode is waiting for
	waited    int                 // ticks for which a peer was in a cluster and this node was not, summed over the peers
	adopting  bool                // a new identity is being stored
}

// stranger is a node recently heard from, where either it or this node has no cluster.
type stranger struct {
	hello
	cluster    uint64
	heard      time.Time
	readmitted bool // Topology has been asked to take it back
}

func newAdmission(peers map[string]string) admission {
	names := appendStrings(nil, slices.Sorted(maps.Keys(peers)))
	return admission{founders: xxhash.Sum64(names), strangers: map[string]stranger{}, invited: map[string]int{}}
}

func (l *link) tickAdmission() {
	a := &l.admission
	maps.DeleteFunc(a.strangers, func(_ string, s stranger) bool {
		return time.Since(s.heard) > silenceTicks*tickInterval
	})
	for address := range a.invited {
		l.sendHello(address, l.header(0, 0))
	}
	if l.self.cluster != 0 {
		return
	}
	for name, address := range l.node.config.Peers {
		if name != l.self.name {
			l.sendHello(address, l.header(0, 0))
		}
		if a.strangers[name].cluster != 0 {
			a.waited++
		}
	}
	l.found()
}

// meet handles a heartbeat when either node has no cluster.
func (l *link) meet(h header, greeting hello) {
	a := &l.admission
	old, known := a.strangers[greeting.name]
	a.strangers[greeting.name] = stranger{greeting, h.cluster, time.Now(), false}
	if l.self.cluster == 0 {
		if h.cluster != 0 || !known || old.disk != greeting.disk {
			l.sendHello(greeting.address, l.header(0, 0))
		}
		l.found()
		return
	}
	listed := l.roster.find(greeting.name)
	switch {
	case listed == nil || listed.leaving:
		l.log.warn("a node is waiting to be added", "name", greeting.name)
	case listed.disk == greeting.disk:
		l.welcome(listed.nodeInfo, greeting.address)
	case l.up(listed.id) != nil || listed.id == l.self.id:
		l.log.warn("a second node is using the name of a live one", "name", greeting.name)
	case listed.volatile:
		if !known || old.disk != greeting.disk || !old.readmitted {
			l.node.submitControl(addCommand(greeting.nodeInfo, listed.id), nil)
		}
		a.strangers[greeting.name] = stranger{greeting, h.cluster, time.Now(), true}
	default:
		l.log.warn("a node has lost its state, and is kept out until it is added again", "name", greeting.name)
	}
}

func (l *link) welcome(n nodeInfo, address string) {
	admitted := identity{nodeInfo: n, cluster: l.self.cluster, founders: l.self.founders}
	b := appendUints(l.header(n.id, 0).append(nil), kindWelcome)
	l.send(address, admitted.append(b))
}

func (l *link) found() {
	names := slices.Sorted(maps.Keys(l.node.config.Peers))
	founders := []nodeInfo{l.self.nodeInfo}
	for _, name := range names {
		s, ok := l.admission.strangers[name]
		switch {
		case name == l.self.name || !ok:
		case s.cluster != 0:
			if l.admission.waited > silenceTicks { // a founder hears of the cluster just before its welcome
				l.log.warn("this node has no state, and is waiting for the cluster to add it", "heard", name)
			}
		case s.founders != l.admission.founders:
			l.log.warn("cannot form a cluster with a node that lists other peers", "name", name)
		default:
			founders = append(founders, s.nodeInfo)
		}
	}
	if names[0] != l.self.name || len(founders) < len(names) {
		return
	}
	for i := range founders {
		founders[i].id = uint64(i + 1)
	}
	l.adopt(randomID(), 1, founders)
}

func (l *link) receiveWelcome(h header, d *decoder) error {
	admitted := decodeIdentity(d)
	if d.end() != nil || h.cluster == 0 || admitted.id == 0 || len(admitted.founders) == 0 {
		return errMalformed
	}
	if admitted.disk == l.self.disk && admitted.name == l.self.name {
		l.adopt(h.cluster, admitted.id, admitted.founders)
	}
	return nil
}

// adopt joins a cluster. The identity is used only once it is on disk.
func (l *link) adopt(cluster, id uint64, founders []nodeInfo) {
	if l.self.cluster != 0 || l.admission.adopting {
		return
	}
	l.admission.adopting = true
	self := l.self
	self.cluster, self.id, self.founders = cluster, id, founders
	l.node.loop.post(func() { l.node.loop.storeIdentity(self) })
}

// joined completes adopt.
func (l *link) joined(self identity) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.self = self
	for _, n := range self.founders {
		if s, ok := l.admission.strangers[n.name]; ok && s.cluster == 0 && s.disk == n.disk {
			l.welcome(n, s.address)
		}
	}
	clear(l.admission.strangers)
}

// invite greets an address until the returned function is called.
func (l *link) invite(address string) (stop func()) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.admission.invited[address]++
	l.sendHello(address, l.header(0, 0))
	return func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		if l.admission.invited[address]--; l.admission.invited[address] == 0 {
			delete(l.admission.invited, address)
		}
	}
}

// applicant returns the node with no cluster that was recently heard under a name.
func (l *link) applicant(name string) (nodeInfo, bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	s, ok := l.admission.strangers[name]
	return s.nodeInfo, ok && s.cluster == 0
}
