// Package rig runs a cluster of replicators under test, with a simple state machine.
package rig

import (
	"context"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/warren/warren/quorum"
)

// Patience bounds every wait.
const Patience = time.Minute

// A Cluster starts and stops nodes, and closes them when the test ends.
type Cluster struct {
	t     testing.TB
	build func(name string) quorum.Replicator

	// Elections counts the calls to Lead(true).
	Elections atomic.Int64

	mu    sync.Mutex
	nodes map[string]*Node
}

// Start returns once the founders form a cluster and all see each other.
func Start(t testing.TB, build func(name string) quorum.Replicator, founders ...string) *Cluster {
	c := &Cluster{t: t, build: build, nodes: map[string]*Node{}}
	t.Cleanup(func() {
		for _, n := range c.Running() {
			c.Stop(n.Name)
		}
	})
	for _, name := range founders {
		c.Start(name)
	}
	for _, n := range c.Running() {
		require.NoError(t, n.Barrier(c.Context()))
		for _, other := range founders {
			c.Await(n.Name+" to see "+other, func() bool { return n.Sees(other) })
		}
	}
	return c
}

// Context ends after Patience.
func (c *Cluster) Context() context.Context {
	ctx, cancel := context.WithTimeout(context.Background(), Patience)
	c.t.Cleanup(cancel)
	return ctx
}

// Await polls until cond holds.
func (c *Cluster) Await(what string, cond func() bool) {
	c.t.Helper()
	for start, pause := time.Now(), time.Millisecond; !cond(); pause = min(pause+time.Millisecond, 20*time.Millisecond) {
		require.Less(c.t, time.Since(start), Patience, "waiting for %s", what)
		time.Sleep(pause)
	}
}

// Start starts a node with whatever it has stored.
func (c *Cluster) Start(name string) *Node {
	n := &Node{Replicator: c.build(name), Name: name, t: c.t, cluster: c, ledgers: map[quorum.GroupID]*Ledger{}}
	require.NoError(c.t, n.Start(n))
	c.mu.Lock()
	defer c.mu.Unlock()
	c.nodes[name] = n
	return n
}

// Stop closes a node without handing anything over.
func (c *Cluster) Stop(name string) {
	c.mu.Lock()
	n := c.nodes[name]
	delete(c.nodes, name)
	c.mu.Unlock()
	_ = n.Close() // Some tests break disks.
	n.closed.Store(true)
	n.mu.Lock()
	defer n.mu.Unlock()
	for _, l := range n.ledgers {
		l.check(l.closed.Load(), "a state machine was left open")
	}
	assert.Zero(c.t, n.pending.Load(), "submissions of %s were left unanswered", name)
}

// Node returns a running node, or nil.
func (c *Cluster) Node(name string) *Node {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.nodes[name]
}

// Running lists the running nodes by name.
func (c *Cluster) Running() (nodes []*Node) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, name := range slices.Sorted(maps.Keys(c.nodes)) {
		nodes = append(nodes, c.nodes[name])
	}
	return nodes
}

// Create makes a group, and returns when it is known everywhere and has a leader.
func (c *Cluster) Create(group quorum.GroupID, members ...string) {
	c.t.Helper()
	n := c.Node(members[0])
	require.Empty(c.t, n.Must(quorum.Topology, Create(group, members...)))
	require.NoError(c.t, n.Barrier(c.Context()))
	c.Leader(group)
}

// Leader waits until exactly one running node leads a group.
func (c *Cluster) Leader(group quorum.GroupID) *Node {
	c.t.Helper()
	var leaders []*Node
	c.Await("one leader", func() bool {
		leaders = slices.DeleteFunc(c.Running(), func(n *Node) bool { return !n.Leads(group) })
		return len(leaders) == 1
	})
	return leaders[0]
}

// Converge waits until the named nodes have exactly these records.
func (c *Cluster) Converge(group quorum.GroupID, records []string, names ...string) {
	c.t.Helper()
	for _, name := range names {
		n := c.Node(name)
		c.Await(name+" to catch up", func() bool { return n.Ledger(group) != nil && len(n.Records(group)) >= len(records) })
		require.True(c.t, slices.Equal(records, n.Records(group)), "%s has %v, not %v", name, n.Records(group), records)
	}
}

// A Node is a replicator and its host.
type Node struct {
	quorum.Replicator
	Name string

	Changes       atomic.Int64
	FailSnapshots atomic.Bool
	// Tolerant turns off the state machines' checks, for tests that forge commands.
	Tolerant atomic.Bool
	// Skew is added to the node's clock, in nanoseconds.
	Skew atomic.Int64
	// Handler answers calls.
	Handler atomic.Pointer[func(ctx context.Context, from quorum.Node, request []byte) ([]byte, error)]

	t       testing.TB
	cluster *Cluster
	closed  atomic.Bool
	pending atomic.Int64
	mu      sync.Mutex
	ledgers map[quorum.GroupID]*Ledger
}

// Open implements [quorum.Host].
func (n *Node) Open(group quorum.GroupID) (quorum.StateMachine, error) {
	l := &Ledger{node: n, group: group, state: State{}.clone()}
	l.check(!n.closed.Load(), "Open was called after Close")
	n.mu.Lock()
	defer n.mu.Unlock()
	topology, previous := n.ledgers[quorum.Topology], n.ledgers[group]
	l.check((topology == nil) == (group == quorum.Topology), "Topology was not opened first, and once")
	l.check(topology == nil || !topology.called.Load(), "a group was opened during a call to Topology")
	l.check(previous == nil || previous.closed.Load(), "a group was opened twice")
	n.ledgers[group] = l
	return l, nil
}

// Handle implements [quorum.Host].
func (n *Node) Handle(ctx context.Context, from quorum.Node, request []byte) ([]byte, error) {
	if handler := n.Handler.Load(); handler != nil {
		return (*handler)(ctx, from, request)
	}
	return append([]byte(n.Name+" heard "+from.Name+" say "), request...), nil
}

// Dir implements [quorum.Host]. The test gives a replicator its folder, if any.
func (*Node) Dir() string { return "" }

// Now implements [quorum.Host].
func (n *Node) Now() time.Time { return time.Now().Add(time.Duration(n.Skew.Load())) }

// NodesChanged implements [quorum.Host].
func (n *Node) NodesChanged() {
	assert.False(n.t, n.closed.Load(), "NodesChanged was called after Close")
	n.Changes.Add(1)
}

// Ledger returns the node's open state machine for a group, or nil.
func (n *Node) Ledger(group quorum.GroupID) *Ledger {
	n.mu.Lock()
	defer n.mu.Unlock()
	if l := n.ledgers[group]; l != nil && !l.closed.Load() {
		return l
	}
	return nil
}

// Records is empty if the node has no replica.
func (n *Node) Records(group quorum.GroupID) []string {
	if l := n.Ledger(group); l != nil {
		return l.State().Records
	}
	return nil
}

// Leads reports what the state machine was last told.
func (n *Node) Leads(group quorum.GroupID) bool {
	l := n.Ledger(group)
	return l != nil && l.leading.Load()
}

// Sees reports whether the node takes another for up.
func (n *Node) Sees(name string) bool {
	return slices.ContainsFunc(n.Nodes(), func(other quorum.Node) bool { return other.Name == name && other.Up })
}

// A Pending is a submission and what became of it.
type Pending struct {
	node       *Node
	submission quorum.Submission
	Done       chan struct{}
	Result     string
	Err        error
}

// Send submits a command.
func (n *Node) Send(group quorum.GroupID, command []byte) *Pending {
	p := &Pending{node: n, Done: make(chan struct{})}
	n.pending.Add(1)
	p.submission = n.Submit(group, command, func(result []byte, err error) {
		if l := n.Ledger(group); l != nil && err == nil {
			l.check(!l.applying.Load(), "done was called during Apply")
		}
		p.Result, p.Err = string(result), err
		n.pending.Add(-1)
		close(p.Done)
	})
	return p
}

// Withdraw is that of the submission.
func (p *Pending) Withdraw() bool {
	ok := p.submission.Withdraw()
	if ok {
		p.node.pending.Add(-1)
	}
	return ok
}

// Finished reports whether done is called within d.
func (p *Pending) Finished(d time.Duration) bool {
	timer := time.NewTimer(d)
	defer timer.Stop()
	select {
	case <-p.Done:
		return true
	case <-timer.C:
		return false
	}
}

// Wait returns what done was given.
func (p *Pending) Wait() (string, error) {
	p.node.t.Helper()
	require.True(p.node.t, p.Finished(Patience), "a submission of %s got no answer", p.node.Name)
	return p.Result, p.Err
}

// Must returns a command's result.
func (n *Node) Must(group quorum.GroupID, command []byte) string {
	n.t.Helper()
	result, err := n.Send(group, command).Wait()
	require.NoError(n.t, err)
	return result
}
