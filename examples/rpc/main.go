// Rpc asks a price service through a queue, and waits for each answer.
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
	b, err := warren.New(warren.Config{})
	if err == nil {
		err = errors.Join(run(context.Background(), b.DefaultVhost()), b.Close())
	}
	if err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context, v *warren.Vhost) error {
	// A request that has waited longer than its caller will is not worth answering.
	const patience = 10 * time.Second
	prices, err := v.DeclareQueue(ctx, "prices", warren.QueueConfig{TTL: patience})
	if err != nil {
		return err
	}
	ctx, stop := context.WithTimeout(ctx, patience)
	defer stop()
	var service errgroup.Group
	service.Go(func() error { return prices.Work(ctx, warren.WorkConfig{Concurrency: 4}, quote) })

	for _, item := range []string{"tea", "caviar"} {
		reply, err := prices.Request(ctx, warren.Message{Body: []byte(item)})
		if err != nil {
			return err
		}
		fmt.Printf("%s: %s %s\n", item, reply.Type, reply.Body)
	}
	stop()
	return service.Wait()
}

// quote answers even when it fails, since returning an error would only retry the request.
func quote(ctx context.Context, d *warren.Delivery) error {
	if string(d.Body) != "tea" {
		return d.Reply(ctx, warren.Message{Type: "error", Body: []byte("not in stock")})
	}
	return d.Reply(ctx, warren.Message{Type: "price", Body: []byte("2.50")})
}
