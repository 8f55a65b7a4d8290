// Tracing carries a W3C trace context through headers: from a request to a publish,
// to a handler that fails once, and on to what that handler publishes.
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

// publishing makes a span for each publish, and writes it into the messages.
func (t *tracer) publishing(next warren.PublishFunc) warren.PublishFunc {
	return func(ctx context.Context, to warren.Destination, messages []warren.Message) error {
		ctx, s := t.start(ctx, "send "+to.Name())
		for _, m := range messages {
			s.inject(m.Headers)
		}
		s.err = next(ctx, to, messages)
		return s.err
	}
}

// handling makes a span for each attempt. Retries keep the headers, so all have the publish as their parent.
func (t *tracer) handling(next warren.Handler) warren.Handler {
	return func(ctx context.Context, d *warren.Delivery) error {
		ctx, s := t.start(extract(ctx, d.Headers), fmt.Sprintf("process %s, attempt %d", d.Source().Name(), d.Attempt))
		s.err = next(ctx, d)
		return s.err
	}
}

func run(ctx context.Context) error {
	t := &tracer{}
	b, err := warren.New(warren.Config{
		PublishMiddleware: []func(warren.PublishFunc) warren.PublishFunc{t.publishing},
		HandlerMiddleware: []func(warren.Handler) warren.Handler{t.handling},
	})
	if err != nil {
		return err
	}
	defer b.Close()
	orders, err := b.DefaultVhost().DeclareQueue(ctx, "orders", warren.QueueConfig{Backoff: warren.Backoff{Min: 10 * time.Millisecond}})
	if err != nil {
		return err
	}
	receipts, err := b.DefaultVhost().DeclareQueue(ctx, "receipts", warren.QueueConfig{})
	if err != nil {
		return err
	}

	// The trace comes from outside, as in the headers of an HTTP request.
	request, _ := t.start(extract(ctx, map[string]any{
		"traceparent": "00-5a1e0f0c9d3b4e7fa2c8b6d4e1f30977-1c2d3e4f5a6b7c8d-01",
		"tracestate":  "shop=eu",
	}), "POST /orders")
	if err := orders.Publish(request, warren.Message{Body: []byte("1001")}); err != nil {
		return err
	}

	ctx, stop := context.WithCancel(ctx)
	defer stop()
	workers, ctx := errgroup.WithContext(ctx)
	workers.Go(func() error {
		return orders.Work(ctx, warren.WorkConfig{}, func(ctx context.Context, d *warren.Delivery) error {
			if d.Attempt == 1 {
				return errors.New("the bank is busy")
			}
			return receipts.Publish(ctx, warren.Message{Body: d.Body})
		})
	})
	workers.Go(func() error {
		return receipts.Work(ctx, warren.WorkConfig{}, func(context.Context, *warren.Delivery) error {
			stop()
			return nil
		})
	})
	if err := workers.Wait(); err != nil {
		return err
	}
	t.print("1c2d3e4f5a6b7c8d", "")
	return nil
}
