package warren

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"github.com/warren/warren/internal/machine"
)

// A Tx is publishes and settlements that take effect together or not at all, even
// across a crash. Nothing happens until Commit. It is not safe for concurrent use.
type Tx struct {
	vhost  *Vhost
	commit *commit // nil once it is over
	err    error   // the first failure, which dooms it
}

// Begin starts a transaction. One that is never committed has no effect.
func (v *Vhost) Begin() *Tx {
	tx := &Tx{vhost: v, commit: newCommit(v.broker)}
	tx.commit.mode = everything
	return tx
}

var errTxOver = fmt.Errorf("warren: %w", invalid("the transaction is over"))

// Publish checks, copies and routes a message for Commit. After an error from this or any other method, Commit fails too.
func (tx *Tx) Publish(ctx context.Context, to Destination, m Message) error {
	if tx.commit == nil {
		return errTxOver
	}
	return tx.note(tx.vhost.intercept(ctx, to, []Message{m}, eachOf(func(ctx context.Context, to *node, m *Message) error {
		if err := cmp.Or(tx.commit.roomFor(to, len(m.Body)), tx.vhost.broker.cluster.catchUp(ctx)); err != nil {
			return err
		}
		return to.unlessDropped(tx.commit.add(to, m))
	})))
}

func (tx *Tx) note(err error) error {
	tx.err = cmp.Or(tx.err, err)
	return err
}

// roomFor bounds what a transaction or batch holds, which the memory limit does not count.
func (c *commit) roomFor(to *node, body int) error {
	const itemSize = 96
	if len(c.items) > 0 && c.size+body+len(c.items)*itemSize > maxMessageSize {
		return to.fault(fmt.Errorf("%w: a transaction or batch holds at most %d bytes", ErrTooLarge, maxMessageSize))
	}
	return nil
}

// Ack acknowledges d as part of the transaction.
func (tx *Tx) Ack(d *Delivery) error { return tx.settle(d, machine.Settlement{Outcome: machine.Ack}) }

// Nack requeues d as part of the transaction.
func (tx *Tx) Nack(d *Delivery) error { return tx.settle(d, machine.Settlement{Outcome: machine.Nack}) }

// Reject dead-letters d as part of the transaction.
func (tx *Tx) Reject(d *Delivery, cause error) error { return tx.settle(d, rejection(cause)) }

func (tx *Tx) settle(d *Delivery, s machine.Settlement) error {
	if tx.commit == nil {
		return errTxOver
	}
	if d == nil || d.consumer == nil {
		return tx.note(errNotDelivered)
	}
	if _, err := tx.vhost.member(d.host.handle); err != nil {
		return tx.note(err)
	}
	s.Tag = d.tag
	tx.commit.settles = append(tx.commit.settles, settle{d.consumer, d, s})
	return nil
}

// Commit applies the transaction and waits until it is stored. After an error, other than
// [ErrUncertain], nothing has happened and its deliveries are still unsettled. Either way the transaction is over.
func (tx *Tx) Commit(ctx context.Context) error {
	c := tx.commit
	if c == nil {
		return errTxOver
	}
	var confirm Confirm
	err := cmp.Or(tx.err, ctx.Err())
	if err == nil {
		err = c.awaitMemory(ctx)
	}
	if err == nil {
		confirm, err = c.run(ctx)
	}
	if tx.Rollback(); err != nil {
		return err
	}
	return confirm.Wait(ctx)
}

// Rollback ends the transaction with no effect. After Commit it does nothing, so it can be deferred.
func (tx *Tx) Rollback() {
	if tx.commit != nil {
		tx.commit.free()
		tx.commit = nil
	}
}

// A settle is a settlement that is part of a commit.
type settle struct {
	consumer *Consumer
	delivery *Delivery // nil if the caller goes by tags
	machine.Settlement
}

// lockConsumers keeps the consumers of the settlements from changing, and adds their hosts to those to lock.
func (c *commit) lockConsumers() (unlock func()) {
	slices.SortStableFunc(c.settles, func(a, b settle) int { return cmp.Compare(a.consumer.serial, b.consumer.serial) })
	var locked []*Consumer
	for _, s := range c.settles {
		if len(locked) == 0 || locked[len(locked)-1] != s.consumer {
			s.consumer.mu.Lock()
			s.consumer.flush()
			locked, c.hosts = append(locked, s.consumer), append(c.hosts, s.consumer.host)
		}
	}
	return func() {
		for _, consumer := range locked {
			consumer.mu.Unlock()
		}
	}
}

// checkSettles returns an error unless every settlement can still be made.
func (c *commit) checkSettles() error {
	seen := make(map[*Delivery]bool, len(c.settles))
	for _, s := range c.settles {
		if err := s.consumer.settleable(s.delivery); err != nil {
			return err
		}
		if s.delivery != nil && seen[s.delivery] {
			return s.consumer.host.fault(ErrSettled)
		}
		if h := s.consumer.host; h.stream != nil && h.replica == nil && !h.machine.Holds(s.consumer.id, s.Tag) {
			return h.fault(ErrRevoked)
		}
		if seen[s.delivery] = true; s.consumer.host.durable {
			if err := c.broker.disk.err(); err != nil {
				return err
			}
		}
	}
	return nil
}

// eachSettlement marks the settlements as made, and shows each consumer's command.
func (c *commit) eachSettlement(apply func(*Consumer, *machine.Command)) {
	for i, s := range c.settles {
		s.consumer.record(s.delivery, s.Settlement)
		if i+1 == len(c.settles) || c.settles[i+1].consumer != s.consumer {
			apply(s.consumer, s.consumer.command(machine.Settle))
		}
	}
}

// applySettles reports whether any settlement is journalled.
func (c *commit) applySettles() (stored bool) {
	c.eachSettlement(func(consumer *Consumer, cmd *machine.Command) {
		consumer.host.apply(c.now, cmd)
		stored = stored || consumer.host.durable
	})
	return stored
}
