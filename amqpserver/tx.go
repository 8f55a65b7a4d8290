package amqpserver

import (
	"context"
	"log/slog"

	"github.com/warren/warren"
	"github.com/warren/warren/internal/wire"
)

// A transaction holds what waits for tx.commit, apart from the messages in the channel's batch.
type transaction struct {
	settled  []unacked
	outcomes []warren.Outcome // of each of those
	returns  []byte           // frames
	refused  bool             // OnPublish has refused a message
	size     int              // its part of conn.held
}

func (ch *channel) transact(r *wire.Fields) error {
	err := r.End()
	switch {
	case err != nil:
	case ch.method == wire.TxSelect && ch.confirms.enabled:
		err = wire.PreconditionFailed.Errorf("cannot switch from confirm to tx mode")
	case ch.method == wire.TxSelect:
		if ch.needBatch(); ch.tx == nil {
			ch.tx = new(transaction)
		}
	case ch.tx == nil:
		err = wire.PreconditionFailed.Errorf("channel is not transactional")
	case ch.method == wire.TxCommit:
		err = ch.commit()
	default:
		ch.batch.Discard()
		ch.mu.Lock()
		ch.unacked.restore(ch.tx.settled)
		ch.mu.Unlock()
		ch.endTransaction()
	}
	return ch.answer(ch.method+1, false, err)
}

func (ch *channel) commit() error {
	tx := ch.tx
	defer ch.endTransaction()
	for i, u := range tx.settled {
		ch.batch.Settle(u.from.from, u.from.meant(tx.outcomes[i]), u.inner)
	}
	stored := make(chan error, 1)
	ch.batch.Flush(ch.ctx, func(err error) { stored <- err })
	var err error
	select {
	case err = <-stored:
	case <-ch.ctx.Done():
		return context.Cause(ch.ctx)
	}
	ch.mu.Lock()
	defer ch.unlockAndWrite()
	for _, u := range tx.settled {
		u.from.ended(1)
	}
	ch.put(tx.returns)
	if err != nil || tx.refused {
		ch.server.log(slog.LevelWarn, "AMQP transaction failed in part", "connection", ch.info.Name, "error", err)
		return wire.PreconditionFailed.Errorf("partial tx completion")
	}
	return nil
}

func (ch *channel) endTransaction() {
	ch.held -= ch.tx.size
	*ch.tx = transaction{}
}
