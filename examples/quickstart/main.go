// Quickstart routes orders through a topic exchange to workers, retries one
// that keeps failing, and shows it in the dead-letter queue.
package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/warren/warren"
)

func main() {
	if err := run(context.Background()); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context) error {
	b, err := warren.New(warren.Config{}) // warren.Open(ctx, "data", ...) survives restarts
	if err != nil {
		return err
	}
	defer b.Close()
	v := b.DefaultVhost()

	orders, err := v.DeclareExchange(ctx, "orders", warren.ExchangeConfig{Kind: warren.Topic})
	if err != nil {
		return err
	}
	emails, err := v.DeclareQueue(ctx, "emails", warren.QueueConfig{
		MaxAttempts: 3,
		Backoff:     warren.Backoff{Min: 20 * time.Millisecond},
		DeadLetter:  warren.DeadLetter{Queue: "emails.failed"},
	})
	if err != nil {
		return err
	}
	if err := orders.Bind(ctx, emails, warren.Binding{Key: "order.*"}); err != nil {
		return err
	}

	err = orders.PublishBatch(ctx, []warren.Message{
		{RoutingKey: "order.created", Body: []byte("1001")},
		{RoutingKey: "order.created", Body: []byte("1002")},
		{RoutingKey: "order.shipped", Body: []byte("1001")},
	})
	if err != nil {
		return err
	}

	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { return emails.Work(ctx, warren.WorkConfig{}, sendEmail) })
	group.Go(func() error { return errors.Join(showFailure(ctx, v), b.Shutdown(ctx)) })
	return group.Wait()
}

func sendEmail(_ context.Context, d *warren.Delivery) error {
	if string(d.Body) == "1002" {
		fmt.Printf("%s %s: attempt %d failed\n", d.RoutingKey, d.Body, d.Attempt)
		return errors.New("mailbox is full")
	}
	fmt.Printf("%s %s: sent\n", d.RoutingKey, d.Body)
	return nil
}

func showFailure(ctx context.Context, v *warren.Vhost) error {
	failed, err := v.Queue("emails.failed")
	if err != nil {
		return err
	}
	c, err := failed.Consume(ctx, warren.ConsumerConfig{})
	if err != nil {
		return err
	}
	defer c.Close()
	d, err := c.Next(ctx)
	if err != nil {
		return err
	}
	death := d.Deaths[0]
	fmt.Printf("dead letter %s from %s (%s): %s\n", d.Body, death.Queue, death.Reason, death.Error)
	return d.Ack()
}
