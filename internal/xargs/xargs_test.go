package xargs_test

import (
	"math"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/warren/warren"
	"github.com/warren/warren/internal/xargs"
)

// The conformance scenarios cover what is refused, and how queues behave. These cover settings made in Go.

func TestDescribedQueueHasTheSameLimits(t *testing.T) {
	for _, cfg := range []warren.QueueConfig{
		{TTL: warren.None, MaxLength: warren.None, MaxBytes: warren.None, Overflow: warren.RefuseAndDeadLetter},
		{TTL: time.Minute, ExpireUnused: time.Hour, MaxLength: 5, MaxBytes: math.MaxInt64, MaxPriority: 3, SingleActiveConsumer: true},
		{MaxLength: 1, Overflow: warren.DropOldest, Transient: true, AutoDelete: true, Deduplication: warren.Deduplication{Window: time.Second, MaxIDs: 9}},
		{MaxLength: 1, Type: warren.Quorum, Replicas: 5, MaxAttempts: 4, DeadLetter: warren.DeadLetter{Exchange: warren.DefaultExchange, EmptyRoutingKey: true}},
		{MaxLength: 1, Type: warren.Quorum, MaxAttempts: warren.Unlimited, DeadLetter: warren.DeadLetter{Exchange: "x", RoutingKey: "k"}},
	} {
		described := xargs.DescribeQueue("/", "q", cfg)
		back, err := described.Config()
		require.NoError(t, err)
		assert.Equal(t, described, xargs.DescribeQueue("/", "q", back))
		assert.NoError(t, described.Equivalent(described))

		// What no argument can say is RabbitMQ's.
		cfg.Quirks, cfg.Arguments = back.Quirks, back.Arguments
		cfg.DeadLetter.Discard, cfg.DeadLetter.AtMostOnce = cfg.DeadLetter.Exchange == "", cfg.DeadLetter.Exchange != ""
		if cfg.Type == 0 {
			cfg.Type, cfg.MaxAttempts = warren.Classic, warren.Unlimited
		}
		assert.Equal(t, cfg, back)
	}
}

func TestDescribedExchangeIsTheSame(t *testing.T) {
	for _, cfg := range []warren.ExchangeConfig{
		{},
		{Kind: warren.Topic, Alternate: "other", Internal: true, AutoDelete: true, Transient: true},
		{Kind: warren.ConsistentHash, HashHeader: "h"},
		{Kind: warren.ConsistentHash, HashProperty: warren.HashCorrelationID},
	} {
		back, err := xargs.DescribeExchange("/", "x", cfg).Config()
		require.NoError(t, err)
		back.Arguments = nil
		assert.Equal(t, cfg, back)
	}
}

func TestOnlyItsTypeMakesAnExchangeDelayed(t *testing.T) {
	for _, kind := range []string{"fanout", xargs.Delayed} {
		cfg, err := xargs.Exchange{Type: kind, Arguments: map[string]any{"x-delayed-type": "fanout"}}.Config()
		require.NoError(t, err)
		assert.Equal(t, warren.Fanout, cfg.Kind)
		assert.Equal(t, kind, xargs.DescribeExchange("/", "x", cfg).Type)
	}
}

func TestBindingArgumentsComeBack(t *testing.T) {
	for _, args := range []map[string]any{{}, {"a": 1}, {"x-match": "all", "a": nil}, {"x-match": "any-with-x", "x-a": "b"}} {
		for _, kind := range []warren.ExchangeKind{warren.Direct, warren.Headers} {
			b, err := xargs.Binding(kind, "k", args)
			require.NoError(t, err)
			assert.Equal(t, args, xargs.BindingArguments(b))
		}
	}
}
