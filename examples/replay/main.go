// Replay starts a new service long after the events it needs were published.
// Its group reads the stream's history, carries on with live events, and after
// a fix to its logic seeks back to work everything out again.
package main

import (
	"context"
	"fmt"
	"log"
	"strconv"

	"github.com/warren/warren"
)

func main() {
	if err := run(context.Background()); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context) error {
	b, err := warren.New(warren.Config{}) // warren.Open keeps the stream and its groups on disk
	if err != nil {
		return err
	}
	defer b.Close()

	payments, err := b.DefaultVhost().DeclareStream(ctx, "payments", warren.StreamConfig{Partitions: 4})
	if err != nil {
		return err
	}
	// One account's events share a key, and so a partition and an order.
	err = payments.PublishBatch(ctx, []warren.Message{
		{OrderingKey: "savings", Type: "deposit", Body: []byte("100")},
		{OrderingKey: "current", Type: "deposit", Body: []byte("40")},
		{OrderingKey: "savings", Type: "withdrawal", Body: []byte("30")},
	})
	if err != nil {
		return err
	}

	group, err := payments.DeclareGroup(ctx, "balances", warren.AtFirst())
	if err != nil {
		return err
	}
	balances := map[string]int{}
	sign := map[string]int{"deposit": 1, "withdrawal": 1} // a mistake, to be fixed below
	apply := func(d *warren.Delivery) error {
		amount, err := strconv.Atoi(string(d.Body))
		balances[d.OrderingKey] += sign[d.Type] * amount
		return err
	}
	if err := catchUp(ctx, group, apply); err != nil {
		return err
	}
	fmt.Println("from history:", balances)

	if err := payments.Publish(ctx, warren.Message{OrderingKey: "current", Type: "deposit", Body: []byte("5")}); err != nil {
		return err
	}
	if err := catchUp(ctx, group, apply); err != nil {
		return err
	}
	fmt.Println("after one more:", balances)

	clear(balances)
	sign["withdrawal"] = -1
	if err := group.Seek(ctx, warren.AtFirst()); err != nil {
		return err
	}
	if err := catchUp(ctx, group, apply); err != nil {
		return err
	}
	fmt.Println("after the fix:", balances)
	return nil
}

// catchUp reads as many events as the group is behind. A service that runs for good calls group.Work instead.
func catchUp(ctx context.Context, group *warren.Group, apply func(*warren.Delivery) error) error {
	stats, err := group.Stats(ctx)
	if err != nil {
		return err
	}
	fmt.Println("lag:", stats.Lag)
	c, err := group.Consume(ctx, warren.ConsumerConfig{})
	if err != nil {
		return err
	}
	defer c.Close()
	for range stats.Lag {
		d, err := c.Next(ctx)
		if err != nil {
			return err
		}
		if err := apply(d); err != nil {
			return err
		}
		if err := d.Ack(); err != nil { // commits its offset
			return err
		}
	}
	return nil
}
