// Routing sorts log lines by topic, hands the payment errors on to a headers
// exchange, and collects what matches nothing through an alternate exchange.
package main

import (
	"context"
	"errors"
	"fmt"
	"log"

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
	logs, err := declare(ctx, v)
	if err != nil {
		return err
	}
	err = logs.PublishBatch(ctx, []warren.Message{
		{RoutingKey: "payments.error", Headers: map[string]any{"region": "eu"}, Body: []byte("card declined")},
		{RoutingKey: "payments.error", Headers: map[string]any{"region": "us"}, Body: []byte("bank timed out")},
		{RoutingKey: "payments.refund.info", Body: []byte("refund sent")},
		{RoutingKey: "search.error", Body: []byte("index missing")},
		{RoutingKey: "search.debug", Body: []byte("cache warm")},
	})
	if err != nil {
		return err
	}
	for _, q := range v.Queues() {
		waiting, err := q.Peek(ctx, 10)
		if err != nil {
			return err
		}
		for _, d := range waiting {
			fmt.Printf("%s: %s\n", q.Name(), d.Body)
		}
	}
	return nil
}

func declare(ctx context.Context, v *warren.Vhost) (*warren.Exchange, error) {
	logs, err1 := v.DeclareExchange(ctx, "logs", warren.ExchangeConfig{Kind: warren.Topic, Alternate: "unmatched"})
	regions, err2 := v.DeclareExchange(ctx, "regions", warren.ExchangeConfig{Kind: warren.Headers, Internal: true})
	unmatched, err3 := v.DeclareExchange(ctx, "unmatched", warren.ExchangeConfig{Kind: warren.Fanout, Internal: true})
	if err := errors.Join(err1, err2, err3); err != nil {
		return nil, err
	}
	feed := func(queue string, from *warren.Exchange, binding warren.Binding) error {
		q, err := v.DeclareQueue(ctx, queue, warren.QueueConfig{})
		if err != nil {
			return err
		}
		return from.Bind(ctx, q, binding)
	}
	return logs, errors.Join(
		feed("errors", logs, warren.Binding{Key: "*.error"}),
		feed("payments", logs, warren.Binding{Key: "payments.#"}),
		logs.Bind(ctx, regions, warren.Binding{Key: "payments.error"}),
		feed("eu-pager", regions, warren.Binding{Headers: map[string]any{"region": "eu"}}),
		feed("rest", unmatched, warren.Binding{}),
	)
}
