package xargs

import (
	"maps"

	"github.com/warren/warren"
)

// Overflows are by RabbitMQ's names.
var Overflows = map[string]warren.Overflow{
	"drop-head": warren.DropOldest, "reject-publish": warren.Refuse, "reject-publish-dlx": warren.RefuseAndDeadLetter,
}

// DescribePolicy returns a policy's definition in RabbitMQ's keys, even if it was made in Go.
func DescribePolicy(p *warren.Policy) map[string]any {
	definition := map[string]any{}
	maps.Copy(definition, p.Arguments)
	set := func(key string, value any, wanted bool) {
		if wanted {
			definition[key] = value
		}
	}
	exchange := func(key, name string) { set(key, ExchangeName(name), name != "") }
	set("message-ttl", Millis(p.TTL), p.TTL != 0)
	set("expires", Millis(p.ExpireUnused), p.ExpireUnused != 0)
	set("max-length", int64(max(p.MaxLength, 0)), p.MaxLength != 0)
	set("max-length-bytes", max(p.MaxBytes, 0), p.MaxBytes != 0)
	set("delivery-limit", DeliveryLimit(p.MaxAttempts), p.MaxAttempts != 0)
	set("max-age", FormatAge(p.MaxAge), p.MaxAge != 0)
	if p.Overflow != nil {
		definition["overflow"] = "reject-publish" // the nearest to Block
		for name, overflow := range Overflows {
			set("overflow", name, overflow == *p.Overflow)
		}
	}
	dead := p.DeadLetter
	if dead.Queue != "" {
		dead.Exchange, dead.RoutingKey = warren.DefaultExchange, dead.Queue
	}
	exchange("alternate-exchange", p.Alternate)
	exchange("dead-letter-exchange", dead.Exchange)
	set("dead-letter-routing-key", dead.RoutingKey, dead.RoutingKey != "" || dead.EmptyRoutingKey)
	set("dead-letter-strategy", "at-least-once", p.AtLeastOnce)
	// It is RabbitMQ's default, and classic queues would pass over a policy that spelled it out.
	set("dead-letter-strategy", "at-most-once", dead.AtMostOnce && p.Except&warren.ClassicQueues != 0)
	return definition
}
