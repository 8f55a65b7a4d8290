// Outbox relays events from a database table to a queue. The relay stops between
// publishing rows and deleting them, so after a restart it publishes them again.
// Deduplication by the rows' IDs keeps each event from arriving twice.
package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"os"
	"strconv"
	"time"

	"github.com/warren/warren"
)

// A row would be inserted in the same database transaction as the change that it announces.
type row struct {
	id           int
	order, event string
}

func main() {
	if err := run(context.Background()); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context) error {
	dir, err := os.MkdirTemp("", "outbox")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)

	outbox := []row{{1, "1001", "created"}, {2, "1002", "created"}}
	// This run ends before it can delete the rows that it has published.
	if err := withQueue(ctx, dir, func(q *warren.Queue) error { return relay(ctx, q, outbox) }); err != nil {
		return err
	}

	outbox = append(outbox, row{3, "1001", "paid"})
	return withQueue(ctx, dir, func(q *warren.Queue) error {
		if err := relay(ctx, q, outbox); err != nil {
			return err
		}
		outbox = nil // only now, after the confirm
		return show(ctx, q)
	})
}

func withQueue(ctx context.Context, dir string, use func(*warren.Queue) error) error {
	b, err := warren.Open(ctx, dir, warren.Config{})
	if err != nil {
		return err
	}
	// The window must be longer than the relay can be down.
	q, err := b.DefaultVhost().DeclareQueue(ctx, "orders", warren.QueueConfig{
		Deduplication: warren.Deduplication{Window: 24 * time.Hour},
	})
	if err == nil {
		err = use(q)
	}
	return errors.Join(err, b.Close())
}

func relay(ctx context.Context, q *warren.Queue, rows []row) error {
	batch := make([]warren.Message, len(rows))
	for i, r := range rows {
		batch[i] = warren.Message{ID: strconv.Itoa(r.id), OrderingKey: r.order, Body: []byte(r.event)}
	}
	fmt.Println("relaying", len(rows), "rows")
	return q.PublishBatch(ctx, batch)
}

func show(ctx context.Context, q *warren.Queue) error {
	stats, err := q.Stats(ctx)
	if err != nil {
		return err
	}
	fmt.Println("dropped", stats.Duplicates, "repeats")
	for range stats.Ready {
		d, err := q.Get(ctx)
		if err != nil {
			return err
		}
		fmt.Printf("order %s %s\n", d.OrderingKey, d.Body)
		if err := d.Ack(); err != nil {
			return err
		}
	}
	return nil
}
