package warren

import (
	"github.com/warren/warren/internal/clock"
	"github.com/warren/warren/internal/machine"
	"github.com/warren/warren/internal/replicated"
)

// Each command costs every replica a sync, behind which the next publish would have to wait. So
// receipts, and acknowledgements that no message is waiting for, travel with the node's next
// command, or after quickStride. The replica's order lock guards them.
type deferred struct {
	commands []machine.Command
	weight   int // the deliveries that they concern
	backstop clock.Timer
}

// deferrable reports whether cmd can wait without keeping a message from a consumer.
func (r *replica) deferrable(cmd *machine.Command, freesCredit bool) bool {
	for i := range cmd.Settlements {
		if cmd.Settlements[i].Outcome != machine.Ack {
			return false
		}
	}
	h := r.host
	if h.queue == nil || !freesCredit {
		return h.queue != nil
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	return r.local != nil && !r.local.loading && h.machine != nil && h.machine.Stats().Ready.Count == 0
}

// postpone takes cmd, unless what is held back would then be much of what the consumer may hold.
func (r *replica) postpone(cmd machine.Command, weight int, spec *machine.Spec) bool {
	most, freesCredit := readAhead/8, len(cmd.Settlements) > 0 && !spec.Pull
	if freesCredit {
		most = min(most, spec.Prefetch.Count/8)
	}
	if weight > most || !r.deferrable(&cmd, freesCredit) {
		return false
	}
	r.order.Lock()
	defer r.order.Unlock()
	d := &r.deferred
	if d.weight+weight > most {
		return false
	}
	if len(d.commands) == 0 {
		clk := r.cluster.broker.clock
		clk.Set(&d.backstop, clk.Now()+int64(quickStride))
	}
	cmd.Settlements = append([]machine.Settlement(nil), cmd.Settlements...)
	d.commands, d.weight = append(d.commands, cmd), d.weight+weight
	return true
}

func (r *replica) flush() {
	r.order.Lock()
	defer r.order.Unlock()
	r.sendDeferred()
}

// sendDeferred needs r.order.
func (r *replica) sendDeferred() {
	if d := &r.deferred; len(d.commands) > 0 {
		r.submit((&replicated.Request{Commands: d.commands}).Encode(), false, nil)
		d.commands, d.weight = nil, 0
		r.cluster.broker.clock.Set(&d.backstop, 0)
	}
}
