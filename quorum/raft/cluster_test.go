package raft

import (
	"context"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/require"

	"github.com/warren/warren/quorum"
	"github.com/warren/warren/quorum/internal/rig"
	"github.com/warren/warren/quorum/quorumtest"
)

// tinyLimits make a few commands enough for pages, snapshots and checkpoints.
var tinyLimits = limits{
	batch: 256, page: 1 << 10, block: 1 << 10, heldSnapshot: 2 << 10,
	busySlack: 8 << 10, idleSlack: 1 << 10, lag: 4 << 10, unpaged: 16 << 10, journal: 64 << 10,
}

// world is the disks and the network of a test's nodes, which have their names as addresses.
type world struct {
	*Network
	t        testing.TB
	founders []string
	dir      string // empty for memory
	adjust   func(*Replicator)
	log      testLog
}

func newWorld(t testing.TB, founders ...string) *world {
	w := &world{Network: NewNetwork(1), t: t, founders: founders, dir: t.TempDir()}
	w.log.watch(t)
	return w
}

func (w *world) config(name string) Config {
	config := Config{Node: name, Peers: map[string]string{name: name}, Network: w.Network, Logger: w.log.logger()}
	for _, founder := range w.founders {
		config.Peers[founder] = founder
	}
	if w.dir != "" {
		config.Dir = filepath.Join(w.dir, name)
	}
	return config
}

func (w *world) Replicator(name string) quorum.Replicator {
	n, err := New(w.config(name))
	require.NoError(w.t, err)
	if w.adjust != nil {
		w.adjust(n)
	}
	return n
}

func (w *world) Address(name string) string { return name }
func (w *world) Wipe(name string)           { require.NoError(w.t, os.RemoveAll(filepath.Join(w.dir, name))) }
func (w *world) start() *rig.Cluster        { return rig.Start(w.t, w.Replicator, w.founders...) }

func inner(n *rig.Node) *Replicator { return n.Replicator.(*Replicator) }

// inBubble runs a test of three nodes that it has yet to start.
func inBubble(t *testing.T, test func(t *testing.T, w *world)) {
	synctest.Test(t, func(t *testing.T) { test(t, newWorld(t, "a", "b", "c")) })
}

// testLog keeps what nodes log, shows it if the test fails, and fails the test if a
// replica was stopped by one of Raft's panics that the test did not ask for.
type testLog struct {
	hostile bool

	mu    sync.Mutex
	lines []string
}

func (l *testLog) watch(t testing.TB) {
	t.Cleanup(func() {
		if !l.hostile && l.contains("raft cannot go on") {
			t.Error("a replica panicked")
		}
		if t.Failed() {
			t.Log(strings.Join(l.lines[max(len(l.lines)-200, 0):], ""))
		}
	})
}

func (l *testLog) logger() *slog.Logger { return slog.New(slog.NewTextHandler(l, nil)) }

func (l *testLog) Write(p []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.lines = append(l.lines, string(p))
	return len(p), nil
}

func (l *testLog) contains(text string) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return strings.Contains(strings.Join(l.lines, ""), text)
}

// onLoop returns what f finds in a node's loop.
func onLoop[T any](t testing.TB, n *rig.Node, f func(l *loop) T) T {
	l := &inner(n).loop
	value, err := query(context.Background(), l, func() T { return f(l) })
	require.NoError(t, err)
	return value
}

func TestSuite(t *testing.T) {
	quorumtest.Run(t, quorumtest.Config{
		Synctest:   true,
		NewCluster: func(t *testing.T, founders []string) quorumtest.Cluster { return newWorld(t, founders...) },
	})
}
