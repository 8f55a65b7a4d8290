package warren

import (
	"context"
	"slices"
	"sync/atomic"
)

// A Destination is somewhere that messages can go: an [*Exchange], a [*Queue] or a [*Stream].
type Destination interface {
	Name() string
	Publish(ctx context.Context, m Message) error
	PublishBatch(ctx context.Context, messages []Message) error
	self() *node
}

// A node is what all destinations have in common: a place in the graph of bindings.
type node struct {
	vhost  *Vhost
	name   string
	id     uint64
	kind   string // for errors
	handle Destination
	gone   atomic.Bool
	// stored says that it outlives a restart of a durable broker.
	stored bool
	policy atomic.Pointer[policy] // changes under the topology's lock

	// One of these is set.
	exchange *Exchange
	host     *host

	inbound map[*binding]struct{} // guarded by the topology's lock
}

// Name returns the name it was declared with.
func (n *node) Name() string { return n.name }

// Vhost returns the vhost it belongs to.
func (n *node) Vhost() *Vhost { return n.vhost }

func (n *node) self() *node { return n }

func (n *node) fault(err error) error { return fault(n.kind, n.name, err) }

// usable returns why n is not, if it is not.
func (n *node) usable() error {
	switch {
	case n.vhost.broker.closed.Load():
		return errBrokerClosed
	case n.gone.Load():
		return n.fault(ErrNotFound)
	}
	return nil
}

// member returns the node of d, which must be in v.
func (v *Vhost) member(d Destination) (*node, error) {
	if d == nil {
		return nil, fault("vhost", v.name, invalid("the destination is nil"))
	}
	n := d.self()
	if n.vhost != v {
		return nil, n.fault(invalid("it is not in vhost %q", v.name))
	}
	return n, n.usable()
}

// A DeleteCondition makes a deletion fail unless it holds.
type DeleteCondition uint8

const (
	// IfUnused asks that a queue have no consumers, or that an exchange have no bindings from it.
	IfUnused DeleteCondition = 1 + iota
	// IfEmpty asks that a queue have no messages.
	IfEmpty
)

func (n *node) delete(ctx context.Context, conditions []DeleteCondition) (int, error) {
	if err := n.usable(); err != nil {
		return 0, err
	}
	s := &step{Op: opDrop, ID: n.id, Name: n.name, IfUnused: slices.Contains(conditions, IfUnused), IfEmpty: slices.Contains(conditions, IfEmpty)}
	if n.host != nil && n.host.replica != nil {
		return n.host.replica.delete(ctx, s)
	}
	out, err := n.vhost.change(ctx, s)
	return out.count, err
}
