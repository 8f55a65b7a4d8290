package raft

import (
	"context"
	"encoding/binary"
	"fmt"
	"io"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/warren/warren/quorum"
)

// counter is a host and a state machine that do as little as they can. A command to
// Topology is a group's number and then its members, a letter each.
type counter struct {
	*Replicator
	group   quorum.GroupID
	backlog bool // the state counts as growing with each command
	size    int64
	led     *atomic.Int64
}

func (c *counter) Open(group quorum.GroupID) (quorum.StateMachine, error) {
	return &counter{Replicator: c.Replicator, group: group, backlog: c.backlog, led: c.led}, nil
}

func (c *counter) Apply(command quorum.Command) ([]byte, error) {
	if c.group != quorum.Topology {
		c.size += int64(len(command.Data)) * int64(bit(c.backlog))
		return nil, nil
	}
	var members []string
	for _, name := range command.Data[8:] {
		members = append(members, string(name))
	}
	return nil, c.Create(quorum.GroupID(binary.BigEndian.Uint64(command.Data)), members)
}

func (*counter) Handle(context.Context, quorum.Node, []byte) ([]byte, error) { return nil, nil }

func (*counter) Now() time.Time                       { return time.Now() }
func (*counter) Dir() string                          { return "" }
func (*counter) NodesChanged()                        {}
func (c *counter) Snapshot() (quorum.Snapshot, error) { return c, nil }
func (*counter) Write(io.Writer) error                { return nil }
func (*counter) Release()                             {}
func (*counter) Restore(io.Reader) error              { return nil }
func (c *counter) Size() int64                        { return c.size }
func (c *counter) Lead(leading bool)                  { c.led.Add(int64(bit(leading))) }
func (*counter) Close()                               {}

// bench is three nodes on loopback TCP, with disks.
type bench struct {
	*testing.B
	nodes map[string]*Replicator
	led   atomic.Int64
}

// newBench makes groups numbered from 1 with the same members.
func newBench(b *testing.B, groups int, members string, backlog bool) *bench {
	s, c := newSockets(b, "a", "b", "c"), &bench{B: b, nodes: map[string]*Replicator{}}
	for name := range s.peers {
		n := s.replicator(name).(*Replicator)
		require.NoError(b, n.Start(&counter{Replicator: n, backlog: backlog, led: &c.led}))
		b.Cleanup(func() { _ = n.Close() })
		c.nodes[name] = n
	}
	c.create(1, groups, members)
	return c
}

func (c *bench) create(first, count int, members string) {
	a := c.nodes["a"]
	require.NoError(c, a.Barrier(c.Context()))
	for i := range count {
		a.Submit(quorum.Topology, append(binary.BigEndian.AppendUint64(nil, uint64(first+i)), members...), nil)
	}
	require.NoError(c, a.Barrier(c.Context()))
	c.flood(a, first+count-1, first+count-1, 1024, nil)
}

// flood submits n commands across the groups, and keeps up to window outstanding.
func (c *bench) flood(from *Replicator, n, groups, window int, command []byte) {
	slots := make(chan struct{}, window)
	var wg sync.WaitGroup
	wg.Add(n)
	done := func(_ []byte, err error) {
		if err != nil {
			c.Error(err)
		}
		<-slots
		wg.Done()
	}
	for i := range n {
		slots <- struct{}{}
		from.Submit(quorum.GroupID(1+i%groups), command, done)
	}
	wg.Wait()
}

func BenchmarkThroughput(b *testing.B) {
	for _, test := range []struct {
		from, members        string
		size, groups, window int
	}{
		{"a", "abc", 64, 1, 4096},
		{"b", "abc", 64, 1, 4096},
		{"a", "abc", 64, 1, 16},
		{"a", "abc", 64, 100, 4096},
		{"a", "abc", 1 << 10, 1, 1024},
		{"a", "abc", 64 << 10, 1, 64},
		{"a", "a", 64, 1, 4096},
		{"b", "a", 64, 1, 4096},
	} {
		name := fmt.Sprintf("%s-to-%s/size=%d/groups=%d/window=%d", test.from, test.members, test.size, test.groups, test.window)
		b.Run(name, func(b *testing.B) {
			c := newBench(b, test.groups, test.members, false)
			led := c.led.Load()
			b.SetBytes(int64(test.size))
			b.ReportAllocs()
			b.ResetTimer()
			c.flood(c.nodes[test.from], b.N, test.groups, test.window, make([]byte, test.size))
			b.ReportMetric(float64(b.N)/b.Elapsed().Seconds(), "commands/s")
			b.ReportMetric(float64(c.led.Load()-led), "elections")
		})
	}
}

func BenchmarkLatency(b *testing.B) {
	for _, test := range []struct{ from, members string }{{"a", "abc"}, {"b", "abc"}, {"a", "a"}, {"b", "a"}} {
		b.Run(test.from+"-to-"+test.members, func(b *testing.B) {
			c := newBench(b, 1, test.members, false)
			command, answers := make([]byte, 200), make(chan error, 1)
			done := func(_ []byte, err error) { answers <- err }
			var times []time.Duration
			b.ReportAllocs()
			for b.Loop() {
				start := time.Now()
				c.nodes[test.from].Submit(1, command, done)
				require.NoError(b, <-answers)
				times = append(times, time.Since(start))
			}
			slices.Sort(times)
			b.ReportMetric(float64(times[len(times)/2].Microseconds()), "p50-µs")
			b.ReportMetric(float64(times[len(times)*99/100].Microseconds()), "p99-µs")
		})
	}
}

// BenchmarkFailover closes the leader of every group, and times one command to each.
func BenchmarkFailover(b *testing.B) {
	for _, groups := range []int{1, 1000} {
		b.Run(fmt.Sprintf("groups=%d", groups), func(b *testing.B) {
			var longest time.Duration
			for range b.N {
				b.StopTimer()
				c := newBench(b, groups, "abc", false)
				b.StartTimer()
				start := time.Now()
				c.nodes["a"].cancel(quorum.ErrClosed)
				c.flood(c.nodes["c"], groups, groups, groups, nil)
				longest = max(longest, time.Since(start))
				b.StopTimer()
				for _, n := range c.nodes {
					require.NoError(b, n.Close())
				}
			}
			b.ReportMetric(longest.Seconds()*1000, "longest-ms")
		})
	}
}
