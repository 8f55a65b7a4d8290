package rig

import (
	"bytes"
	"encoding/gob"
	"errors"
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/warren/warren/quorum"
)

// Write adds a record to a ledger. Its result is the record before.
func Write(record string) []byte { return Padded(record, 0) }

// Padded is Write with bytes that the ledger does not keep.
func Padded(record string, padding int) []byte {
	return append([]byte("write "+record+" "), make([]byte, padding)...)
}

// Read returns the last record.
func Read() []byte { return []byte("read") }

// Keep makes a ledger's state larger by size bytes.
func Keep(size int) []byte { return append([]byte("keep  "), bytes.Repeat([]byte{'k'}, size)...) }

// Shed undoes every Keep.
func Shed() []byte { return []byte("shed") }

// Produce has a result of the given size.
func Produce(size int) []byte { return fmt.Appendf(nil, "produce %d", size) }

// Fail makes Apply return an error on one node, until that restarts.
func Fail(node *Node) []byte {
	return fmt.Appendf(nil, "fail %s/%d", node.Name, node.Self().Incarnation)
}

// Create is for Topology. Its result is the text of any error.
func Create(group quorum.GroupID, members ...string) []byte {
	return fmt.Appendf(nil, "create %d %s", group, strings.Join(members, " "))
}

// Destroy is for Topology.
func Destroy(group quorum.GroupID) []byte { return fmt.Appendf(nil, "destroy %d", group) }

// State is what a ledger replicates.
type State struct {
	Records      []string
	Ballast      [][]byte
	Size         int64
	Time         time.Time
	Incarnations map[string]uint64
}

func (s State) clone() State {
	s.Records, s.Ballast = slices.Clip(s.Records), slices.Clip(s.Ballast)
	incarnations := map[string]uint64{}
	for name, n := range s.Incarnations {
		incarnations[name] = n
	}
	s.Incarnations = incarnations
	return s
}

// A Ledger is a state machine that fails the test if it is called against the contract.
type Ledger struct {
	Snapshots, Restores atomic.Int64

	node  *Node
	group quorum.GroupID

	called, applying, closed, captured atomic.Bool
	leading                            atomic.Bool

	mu    sync.Mutex
	state State
}

// State returns a copy.
func (l *Ledger) State() State {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.state.clone()
}

func (l *Ledger) check(ok bool, what string) {
	if !ok && !l.node.Tolerant.Load() {
		assert.Fail(l.node.t, what, "node %s, group %d", l.node.Name, l.group)
	}
}

func (l *Ledger) enter() (leave func()) {
	l.check(!l.called.Swap(true), "two of a state machine's methods ran at once")
	l.check(!l.closed.Load(), "a state machine was called after Close")
	l.mu.Lock()
	return func() {
		l.mu.Unlock()
		l.called.Store(false)
	}
}

// Apply implements [quorum.StateMachine].
func (l *Ledger) Apply(c quorum.Command) ([]byte, error) {
	defer l.enter()()
	l.applying.Store(true)
	defer l.applying.Store(false)
	s := &l.state
	l.check(!c.Time.Before(s.Time), "time went back")
	l.check(c.Incarnation != 0 && c.Incarnation >= s.Incarnations[c.Node], "an earlier incarnation's command was applied")
	s.Time, s.Incarnations[c.Node] = c.Time, c.Incarnation

	verb, rest, _ := bytes.Cut(c.Data, []byte(" "))
	argument, rest, _ := bytes.Cut(rest, []byte(" "))
	number, _ := strconv.Atoi(string(argument))
	var last []byte
	if len(s.Records) > 0 {
		last = []byte(s.Records[len(s.Records)-1])
	}
	switch string(verb) {
	case "write":
		s.Records, s.Size = append(s.Records, string(argument)), s.Size+int64(len(argument))
		return last, nil
	case "read":
		return last, nil
	case "keep":
		s.Ballast, s.Size = append(s.Ballast, rest), s.Size+int64(len(rest))
	case "shed":
		for _, b := range s.Ballast {
			s.Size -= int64(len(b))
		}
		s.Ballast = nil
	case "produce":
		return bytes.Repeat([]byte{'p'}, number), nil
	case "fail":
		if bytes.Equal(c.Data, Fail(l.node)) {
			return nil, ErrInjected
		}
	case "create":
		if err := l.node.Create(quorum.GroupID(number), strings.Fields(string(rest))); err != nil {
			return []byte(err.Error()), nil
		}
	case "destroy":
		l.node.Destroy(quorum.GroupID(number))
	}
	return nil, nil
}

// ErrInjected is the error that tests make state machines return.
var ErrInjected = errors.New("injected fault")

// Snapshot implements [quorum.StateMachine].
func (l *Ledger) Snapshot() (quorum.Snapshot, error) {
	defer l.enter()()
	l.check(!l.captured.Swap(true), "two snapshots were unreleased")
	return &capture{l, l.state.clone()}, nil
}

type capture struct {
	ledger *Ledger
	state  State
}

func (c *capture) Write(w io.Writer) error {
	if c.ledger.node.FailSnapshots.Load() {
		return ErrInjected
	}
	c.ledger.Snapshots.Add(1)
	return gob.NewEncoder(w).Encode(c.state)
}

func (c *capture) Release() {
	c.ledger.check(c.ledger.captured.Swap(false), "a snapshot was released twice")
}

// Restore implements [quorum.StateMachine].
func (l *Ledger) Restore(r io.Reader) error {
	defer l.enter()()
	l.check(!l.captured.Load(), "Restore was called with a snapshot unreleased")
	l.Restores.Add(1)
	l.state = State{}.clone()
	return gob.NewDecoder(r).Decode(&l.state)
}

// Size implements [quorum.StateMachine].
func (l *Ledger) Size() int64 {
	defer l.enter()()
	return l.state.Size
}

// Lead implements [quorum.StateMachine].
func (l *Ledger) Lead(leading bool) {
	defer l.enter()()
	l.check(l.leading.Swap(leading) != leading, "Lead repeated itself")
	if leading {
		l.node.cluster.Elections.Add(1)
	}
}

// Close implements [quorum.StateMachine].
func (l *Ledger) Close() {
	defer l.enter()()
	l.check(!l.captured.Load(), "Close was called with a snapshot unreleased")
	l.closed.Store(true)
}
