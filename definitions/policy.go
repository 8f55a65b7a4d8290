package definitions

import (
	"cmp"
	"errors"
	"maps"
	"math"
	"slices"
	"strings"
	"time"

	"github.com/warren/warren"
	"github.com/warren/warren/internal/pattern"
	"github.com/warren/warren/internal/xargs"
)

type policy struct {
	origin
	vhost string
	warren.Policy
}

const (
	classic = warren.ClassicQueues
	quorum  = warren.QuorumQueues
	streams = warren.Streams
	queues  = classic | quorum | streams
)

var scopes = map[string]warren.PolicyScope{
	"all": queues | warren.Exchanges, "queues": queues, "exchanges": warren.Exchanges,
	"classic_queues": classic, "quorum_queues": quorum, "streams": streams,
}

// shunnedBy has the types of queue that lack each key. In RabbitMQ they pass over a policy that has
// such a key altogether, and follow the next that matches.
var shunnedBy = map[string]warren.PolicyScope{
	"expires": streams, "message-ttl": streams, "max-length": streams, "overflow": streams,
	"dead-letter-exchange": streams, "dead-letter-routing-key": streams,

	"delivery-limit": classic | streams, "dead-letter-strategy": classic | streams, "target-group-size": classic | streams,
	"max-in-memory-length": classic | streams, "max-in-memory-bytes": classic | streams,

	"max-age": classic | quorum, "stream-max-segment-size-bytes": classic | quorum, "initial-cluster-size": classic | quorum,

	"max-priority": quorum | streams, "queue-mode": quorum | streams, "queue-master-locator": quorum | streams,
	"ha-mode": quorum | streams, "ha-params": quorum | streams, "ha-sync-mode": quorum | streams,
	"ha-promote-on-shutdown": quorum | streams, "ha-promote-on-failure": quorum | streams,
}

// carried is the keys that have no effect here and that RabbitMQ 4.2 takes without a plugin. They are kept for export.
var carried = []string{
	"consumer-timeout", "initial-cluster-size", "max-in-memory-bytes", "max-in-memory-length", "queue-leader-locator",
	"queue-master-locator", "queue-mode", "queue-version", "stream-filter-size-bytes", "stream-max-segment-size-bytes", "target-group-size",
}

func shunning(definition map[string]any) (s warren.PolicyScope) {
	for key := range definition {
		s |= shunnedBy[key]
	}
	return s
}

func (p *parser) readPolicy(o *object) { p.addPolicy(o.short("vhost"), o.name("name"), o) }

func (p *parser) addPolicy(vhost, name string, o *object) {
	o.require("pattern", "definition")
	applyTo := o.choice("apply-to", slices.Sorted(maps.Keys(scopes))...)
	made := warren.Policy{
		Name: name, Pattern: o.text("pattern"), ApplyTo: scopes[cmp.Or(applyTo, "all")], Priority: clamp(o.integer("priority", math.MinInt64)),
	}
	definition := &object{origin{entry: o.entry, prefix: o.path("definition") + "."}, p, o.table("definition")}
	readDefinition(definition, &made)
	o.done()
	switch _, err := pattern.Compile(made.Pattern); {
	case errors.Is(err, pattern.ErrUnsupported):
		o.report("pattern", "the policy is left out: %v", err)
	case err != nil:
		o.failf("pattern", "%w", err)
	default:
		p.policies = append(p.policies, policy{o.origin, vhost, made})
	}
}

func clamp(n int64) int { return int(min(max(n, math.MinInt), math.MaxInt)) }

func readDefinition(o *object, p *warren.Policy) {
	p.Except = shunning(o.fields)
	for _, key := range slices.Sorted(maps.Keys(o.fields)) {
		if o.fields[key] == nil {
			o.failf(key, "is null")
		}
	}
	// limit reads a key for which zero is a real limit.
	limit := func(key string, least, most, unit int64) int64 {
		if !o.has(key) {
			return 0
		}
		return cmp.Or(min(o.integer(key, least), most)*unit, warren.None)
	}
	exchange := func(key string) string {
		if !o.has(key) {
			return ""
		}
		return cmp.Or(o.short(key), warren.DefaultExchange)
	}
	p.TTL = time.Duration(limit("message-ttl", 0, xargs.MaxMillis, int64(time.Millisecond)))
	p.ExpireUnused = time.Duration(limit("expires", 1, xargs.MaxMillis, int64(time.Millisecond)))
	p.MaxLength, p.MaxBytes = int(limit("max-length", 0, math.MaxInt, 1)), limit("max-length-bytes", 0, math.MaxInt64, 1)
	if o.has("delivery-limit") {
		p.MaxAttempts = xargs.MaxAttempts(o.integer("delivery-limit", math.MinInt64))
	}
	if o.has("max-age") {
		var ok bool
		if p.MaxAge, ok = xargs.Age(o.text("max-age")); !ok {
			o.failf("max-age", "must be a number and one of the units Y, M, D, h, m and s")
		}
	}
	if name := o.choice("overflow", slices.Sorted(maps.Keys(xargs.Overflows))...); name != "" {
		p.Overflow = new(xargs.Overflows[name])
	}
	p.Alternate, p.DeadLetter.Exchange = exchange("alternate-exchange"), exchange("dead-letter-exchange")
	p.DeadLetter.EmptyRoutingKey = o.fields["dead-letter-routing-key"] == ""
	p.DeadLetter.RoutingKey = o.short("dead-letter-routing-key")
	strategy := o.choice("dead-letter-strategy", "at-most-once", "at-least-once")
	p.DeadLetter.AtMostOnce, p.AtLeastOnce = strategy == "at-most-once", strategy == "at-least-once"

	p.Arguments = map[string]any{}
	for _, key := range slices.Sorted(maps.Keys(o.fields)) {
		switch {
		case slices.Contains(carried, key):
			p.Arguments[key] = o.fields[key]
			o.report(key, "is kept, but has no effect")
		case strings.HasPrefix(key, "ha-"):
			o.report(key, "mirroring is not supported; use quorum queues")
		case strings.HasPrefix(key, "federation-"):
			o.report(key, "federation is not supported")
		default:
			o.report(key, "this key is not supported")
		}
	}
}

// applyToOf returns the apply-to with which RabbitMQ gives the definition to what p applies to,
// or failing that to as much of it as can be, and to nothing more. It returns "" if there is none.
func applyToOf(p *warren.Policy, definition map[string]any) (best string, exact bool) {
	matters := queues | warren.Exchanges
	if p.Alternate == "" && p.ApplyTo != warren.Exchanges {
		matters = queues
	}
	want, shunned := cmp.Or(p.ApplyTo, scopes["all"])&^p.Except&matters, shunning(definition)
	names := slices.Sorted(maps.Keys(scopes))
	if own := slices.IndexFunc(names, func(name string) bool { return scopes[name] == p.ApplyTo }); own >= 0 {
		names[0], names[own] = names[own], names[0]
	}
	var most warren.PolicyScope
	for _, name := range names {
		switch got := scopes[name] &^ shunned & matters; {
		case got == want:
			return name, true
		case got&^want == 0 && got != 0 && (best == "" || got&most == most && got != most):
			best, most = name, got
		}
	}
	return best, false
}
