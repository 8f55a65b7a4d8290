package warren

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"

	"github.com/warren/warren/internal/codec"
	"github.com/warren/warren/internal/replicated"
	"github.com/warren/warren/internal/settings"
	"github.com/warren/warren/quorum"
)

// change has every node carry out a request, and waits until all that can be reached have.
func (k *Cluster) change(ctx context.Context, s *step) (outcome, error) {
	if k.broker.closed.Load() {
		return outcome{}, errBrokerClosed
	}
	if len(k.Nodes()) == 0 {
		if err := k.WaitForMajority(ctx); err != nil {
			return outcome{}, err
		}
	}
	view := k.view.Load()
	s.Up, s.Down = nil, nil
	for _, n := range k.Nodes() {
		switch _, down := view.down[n.Name]; {
		case n.Leaving:
		case down:
			s.Down = append(s.Down, n.Name)
		default:
			s.Up = append(s.Up, n.Name)
		}
	}
	r := k.changes.call(encodeChange(s)).wait(ctx)
	if errors.Is(r.Err, quorum.ErrNoNode) && !k.allStay(slices.Concat(s.Up, s.Down)) {
		return k.change(ctx, s) // it chose a node that had just begun to leave
	}
	if r.Err != nil {
		return outcome{}, r.Err
	}
	if err := k.spread(ctx); err != nil {
		return outcome{}, uncertain(err)
	}
	k.broker.mu.RLock()
	out := outcome{node: k.broker.nodes[r.Index], count: r.Count}
	k.broker.mu.RUnlock()
	if out.node == nil && r.Index != 0 && s.ID == 0 {
		return k.change(ctx, s) // what it declared has been deleted already
	}
	return out, nil
}

func (k *Cluster) allStay(names []string) bool {
	nodes := k.Nodes()
	return !slices.ContainsFunc(names, func(name string) bool {
		return !slices.ContainsFunc(nodes, func(n quorum.Node) bool { return n.Name == name && !n.Leaving })
	})
}

func encodeChange(s *step) []byte {
	var c codec.Codec
	replicated.CodeFormat(&c)
	settings.Code(&c, s)
	return c.Buf
}

// sweep deletes the transient queues that a node declared before the given incarnation, or just the temporary ones.
func (k *Cluster) sweep(node string, before uint64, temporary bool) {
	k.changes.submit(encodeChange(&step{Op: opSweep, Name: node, Before: before, Temporary: temporary}), false, nil)
}

func (r *replica) swept(node string, before uint64, temporary bool) bool {
	h := r.host
	return !h.stored && r.origin.Node == node && r.origin.Incarnation < before && (!temporary || h.temporary())
}

func (e *edit) sweep(s *step) {
	for _, h := range e.hosts() {
		if h.replica != nil && h.replica.swept(s.Name, s.Before, s.Temporary) {
			e.cascade(&h.node)
		}
	}
}

const defaultReplicas = 3

// replicas returns how many a new host asks for, or 0 if it is not replicated.
func (s *step) replicas() int {
	switch {
	case s.Queue != nil && s.Queue.Type == Quorum:
		return cmp.Or(s.Queue.Replicas, defaultReplicas)
	case s.Stream != nil && !s.Stream.Transient:
		return cmp.Or(s.Stream.Replicas, defaultReplicas)
	}
	return 0
}

// place makes the group of a new host. One that is not replicated lives where it was declared.
func (e *edit) place(s *step) error {
	k, request, replicas := e.cluster, e.request, s.replicas()
	s.Node, s.Incarnation = request.Node, request.Incarnation
	members := []string{s.Node}
	if replicas > 0 && len(request.Up) > 0 {
		turn := int(k.placed % uint64(len(request.Up)))
		members = slices.Concat(request.Up[turn:], request.Up[:turn], request.Down)
		if members = members[:min(replicas, len(members))]; !s.Implicit {
			k.placed++
		}
	}
	return k.fault(k.replicator.Create(quorum.GroupID(e.lastID+1), members))
}

// topologyMachine replicates the topology.
type topologyMachine struct{ *Cluster }

func (k topologyMachine) Apply(command quorum.Command) ([]byte, error) {
	s, c := new(step), codec.Reader(command.Data)
	replicated.CodeFormat(c)
	if settings.Code(c, s); c.Err != nil {
		return nil, fmt.Errorf("change of topology: %w", c.Err)
	}
	s.Node, s.Incarnation = command.Node, command.Incarnation
	e := edit{Broker: k.broker, request: s}
	var r replicated.Response
	e.mu.Lock()
	k.revision++
	r.Err = e.decide(s)
	dropped := k.dropped
	k.dropped = nil
	e.unlock()
	for _, id := range dropped {
		k.replicator.Destroy(quorum.GroupID(id))
	}
	if r.Count = e.count; e.node != nil {
		r.Index = e.node.id
	}
	return encodeResponse(&r), nil
}

func (k topologyMachine) codeCounters(c *codec.Codec) {
	replicated.CodeFormat(c)
	codec.Int(c, &k.broker.lastID)
	codec.Int(c, &k.revision)
	codec.Int(c, &k.placed)
}

type topologySnapshot struct {
	counters []byte
	steps    []*step
}

func (k topologyMachine) Snapshot() (quorum.Snapshot, error) {
	k.broker.mu.RLock()
	defer k.broker.mu.RUnlock()
	var c codec.Codec
	k.codeCounters(&c)
	return &topologySnapshot{c.Buf, k.broker.describe(true)}, nil
}

func (s *topologySnapshot) Write(w io.Writer) error {
	_, err := w.Write(encodeSteps(s.counters, s.steps))
	return err
}

func (*topologySnapshot) Release() {}

// Restore changes only what differs, so that handles and consumers carry on.
func (k topologyMachine) Restore(r io.Reader) error {
	data, err := io.ReadAll(r)
	if err != nil {
		return err
	}
	e := edit{Broker: k.broker}
	e.mu.Lock()
	defer e.unlock()
	c := codec.Reader(data)
	if k.codeCounters(c); c.Err != nil || len(c.Buf) == 0 {
		return cmp.Or(c.Err, codec.ErrMalformed)
	}
	var steps []*step
	err = decodeSteps(c.Buf[1:], func(s *step) error {
		steps = append(steps, s)
		return nil
	})
	if err != nil {
		return err
	}
	return e.become(steps)
}

// A fact is something that a step makes, apart from its settings.
type fact struct {
	op      op
	id      uint64
	name    string
	binding bindingID
}

func (s *step) fact() fact {
	f := fact{op: s.Op, id: s.ID, name: s.Vhost + "\x00" + s.Name}
	if len(s.Policies) > 0 {
		f.name += s.Policies[0].Name
	}
	if s.Binding != nil {
		f.binding = s.Binding.identity(s.To)
	}
	return f
}

// undo returns the step that removes what s makes.
func (s *step) undo() *step {
	switch s.Op {
	case opAddVhost:
		return &step{Op: opDropVhost, Vhost: s.Name}
	case opSetVhost:
		return &step{Op: opSetVhost, Vhost: s.Vhost}
	case opSetPolicies:
		return &step{Op: opSetPolicies, Vhost: s.Vhost, Name: s.Policies[0].Name}
	case opBind:
		return &step{Op: opUnbind, ID: s.ID, To: s.To, Binding: s.Binding}
	default:
		return &step{Op: opDrop, ID: s.ID}
	}
}

// become makes the topology what the steps describe.
func (e *edit) become(steps []*step) error {
	wanted := make(map[fact]bool, len(steps))
	for _, s := range steps {
		wanted[s.fact()] = true
	}
	var todo []*step
	for _, s := range e.describe(true) {
		if !wanted[s.fact()] {
			todo = append(todo, s.undo())
		}
	}
	for _, s := range steps {
		if todo = append(todo, s); s.Op == opAddQueue && e.nodes[s.ID] != nil {
			todo = append(todo, &step{Op: opSetQueue, ID: s.ID, Queue: s.Queue, Stream: s.Stream, Implicit: s.Implicit})
		}
	}
	for _, s := range todo {
		if err := e.perform(s); err != nil {
			return err
		}
	}
	e.changed, e.cluster.dropped = e.hosts(), nil
	return nil
}

func (k topologyMachine) Size() int64 {
	k.broker.mu.RLock()
	defer k.broker.mu.RUnlock()
	return 256 * int64(len(k.broker.nodes))
}

func (k topologyMachine) Lead(leading bool) {
	if k.leading.Store(leading); leading {
		select {
		case k.nodesChanged <- struct{}{}:
		default:
		}
	}
}

func (topologyMachine) Close() {}
