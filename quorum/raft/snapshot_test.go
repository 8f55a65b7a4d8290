package raft

import (
	"fmt"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/warren/warren/quorum"
	"github.com/warren/warren/quorum/internal/rig"
)

func (w *world) startTiny() *rig.Cluster {
	w.adjust = func(n *Replicator) { n.limits = tinyLimits }
	return w.start()
}

func repeat(n *rig.Node, group quorum.GroupID, times int, command []byte) {
	for range times - 1 {
		n.Send(group, command)
	}
	n.Must(group, command)
	time.Sleep(time.Second)
}

func inMemory(t *testing.T, n *rig.Node) int64 {
	return onLoop(t, n, func(l *loop) (size int64) {
		for _, log := range l.logs {
			size += log.unpaged()
		}
		return size
	})
}

func onDisk(n *rig.Node) int64 {
	stats := inner(n).disk.store.Stats()
	return stats.SegmentBytes + stats.JournalBytes
}

func TestBacklogLivesOnDiskAndGivesItBack(t *testing.T) {
	inBubble(t, func(t *testing.T, w *world) {
		c := w.startTiny()
		c.Create(1, "a", "b", "c")
		c.Stop("c")
		a := c.Node("a")
		repeat(a, 1, 1, rig.Keep(4<<10))
		early := a.Ledger(1).Snapshots.Load() // While the state was empty, a snapshot was worth taking.
		repeat(a, 1, 199, rig.Keep(4<<10))
		assert.Equal(t, early, a.Ledger(1).Snapshots.Load(), "a snapshot would be no smaller than the log")
		assert.LessOrEqual(t, inMemory(t, a), tinyLimits.unpaged)
		assert.Greater(t, onDisk(a), int64(800<<10))

		c.Start("c").Must(1, rig.Read())
		assert.Len(t, c.Node("c").Ledger(1).State().Ballast, 200)
		c.Stop("b")
		c.Start("b").Must(1, rig.Read())
		assert.Len(t, c.Node("b").Ledger(1).State().Ballast, 200)

		repeat(a, 1, 1, rig.Shed())
		time.Sleep(servingTicks * tickInterval) // A leader keeps a snapshot that a follower has just fetched.
		for _, n := range c.Running() {
			assert.Less(t, onDisk(n), 2*tinyLimits.unpaged)
		}
	})
}

func TestSnapshotsCostNoMoreThanTheLog(t *testing.T) {
	inBubble(t, func(t *testing.T, w *world) {
		c := w.startTiny()
		c.Create(1, "a")
		a := c.Node("a")
		repeat(a, 1, 1, rig.Keep(200<<10))
		early := a.Ledger(1).Snapshots.Load()
		for range 25 { // In small steps, since a snapshot covers all that is on its way to the machine.
			repeat(a, 1, 10, rig.Padded("x", 4<<10))
		}
		assert.InDelta(t, 4, a.Ledger(1).Snapshots.Load()-early, 1, "the log has grown by five times the state")
		assert.Less(t, onDisk(a), int64(3*200<<10))
	})
}

func TestQuietGroupsDoNotPinSegments(t *testing.T) {
	inBubble(t, func(t *testing.T, w *world) {
		c := w.startTiny()
		c.Create(1, "a")
		a := c.Node("a")
		for group := range quorum.GroupID(20) {
			c.Create(group+2, "a")
			a.Must(group+2, rig.Write(fmt.Sprint(group)))
			a.Must(1, rig.Keep(32<<10))
		}
		repeat(a, 1, 1, rig.Shed())
		assert.Less(t, onDisk(a), int64(64<<10))
		c.Stop("a")
		c.Start("a")
		for group := range quorum.GroupID(20) {
			assert.Equal(t, fmt.Sprint(group), c.Node("a").Must(group+2, rig.Read()))
		}
	})
}

func TestNewMemberCatchesUpUnderLoad(t *testing.T) {
	t.Run("slow", func(t *testing.T) { catchesUp(t, 0, 1) })
	// While a lost packet holds the member up, the log that it needs can outgrow what a leader keeps.
	t.Run("lossy", func(t *testing.T) { catchesUp(t, 0.02, 4) })
}

func catchesUp(t *testing.T, drop float64, mostRestores int64) {
	inBubble(t, func(t *testing.T, w *world) {
		c := w.startTiny()
		c.Create(1, "a", "b")
		a := c.Node("a")
		a.Must(1, rig.Keep(100<<10))
		repeat(a, 1, 40, rig.Padded("x", 4<<10))
		w.SetFaults(Faults{Drop: drop, Delay: 5 * time.Millisecond})
		moved := make(chan error, 1)
		go func() { moved <- a.SetMembers(c.Context(), 1, []string{"a", "b", "c"}) }()
		for len(moved) == 0 {
			a.Must(1, rig.Padded("y", 4<<10))
		}
		require.NoError(t, <-moved)
		c.Converge(1, a.Records(1), "c")
		restores := c.Node("c").Ledger(1).Restores.Load()
		assert.Positive(t, restores)
		assert.LessOrEqual(t, restores, mostRestores)
	})
}

func TestFailedSnapshotIsTriedAgain(t *testing.T) {
	inBubble(t, func(t *testing.T, w *world) {
		c := w.startTiny()
		c.Create(1, "a")
		a := c.Node("a")
		a.FailSnapshots.Store(true)
		repeat(a, 1, 30, rig.Padded("x", 4<<10))
		assert.Greater(t, onDisk(a), int64(100<<10))
		a.FailSnapshots.Store(false)
		time.Sleep(2 * saveRetryTicks * tickInterval)
		assert.Less(t, onDisk(a), 2*tinyLimits.unpaged)
		c.Stop("a")
		c.Start("a")
		c.Converge(1, slices.Repeat([]string{"x"}, 30), "a")
	})
}

func TestDestroyedGroupLeavesNothing(t *testing.T) {
	inBubble(t, func(t *testing.T, w *world) {
		c := w.startTiny()
		c.Create(1, "a", "b", "c")
		repeat(c.Node("a"), 1, 30, rig.Keep(4<<10))
		c.Stop("c")
		c.Node("a").Must(quorum.Topology, rig.Destroy(1))
		require.NoError(t, c.Start("c").Barrier(c.Context()))
		synctest.Wait()
		for _, n := range c.Running() {
			assert.Less(t, onDisk(n), tinyLimits.unpaged)
			assert.Equal(t, 2, onLoop(t, n, func(l *loop) int { return len(l.logs) + len(l.groups) }), "only Topology is left")
		}
	})
}
