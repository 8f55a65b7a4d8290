package definitions

import (
	"cmp"
	"maps"
	"slices"
	"strings"

	"github.com/warren/warren"
	"github.com/warren/warren/internal/xargs"
)

const (
	defaultVhost = "/"
	// reserved starts the names that only the broker gives out.
	reserved = "amq."
	// undefined is what RabbitMQ 3.13 writes for a queue type that is not set.
	undefined = "undefined"
)

// In each entry, the vhost is empty if the file names none.
type (
	vhost struct {
		origin
		name string
		cfg  warren.VhostConfig
	}
	exchange struct {
		origin
		xargs.Exchange
	}
	queue struct {
		origin
		xargs.Queue
	}
	binding struct {
		origin
		vhost, source, destination, key string
		toExchange                      bool
		arguments                       map[string]any
	}
)

// queueType reads a field that may hold the name of a type, or of its Erlang module.
func (o *object) queueType(name string) string {
	if given, ok := o.fields[o.key(name)].(string); ok {
		o.fields[o.key(name)] = strings.TrimSuffix(strings.TrimPrefix(given, "rabbit_"), "_queue")
	}
	return strings.TrimSuffix(o.choice(name, xargs.Classic, xargs.Quorum, xargs.Stream, undefined), undefined)
}

// readVhost looks for each setting both in the entry and in its metadata, since versions differ.
func (p *parser) readVhost(o *object, name string, ignored ...string) {
	metadata := o.object("metadata")
	cfg := warren.VhostConfig{
		Description:      cmp.Or(o.text("description"), metadata.text("description")),
		DefaultQueueType: cmp.Or(metadata.queueType("default_queue_type"), o.queueType("default_queue_type")),
		Tags:             metadata.tags("tags"),
	}
	if tags := o.tags("tags"); tags != nil {
		cfg.Tags = tags
	}
	if o.flag("tracing", false) {
		o.report("tracing", "the firehose tracer is not supported")
	}
	o.limits()
	metadata.done()
	o.done(ignored...)
	p.vhosts = append(p.vhosts, vhost{o.origin, name, cfg})
}

func (p *parser) readExchange(o *object) {
	o.require("name", "type")
	x := xargs.Exchange{
		Vhost: o.short("vhost"), Name: o.short("name"), Type: o.text("type"), Arguments: o.table("arguments"),
		Durable: o.flag("durable", true), AutoDelete: o.flag("auto_delete", false), Internal: o.flag("internal", false),
	}
	if err := x.CheckType(); err != nil && !fromPlugin(x.Type) {
		o.failf("type", "%w", err)
	}
	o.checkArguments(x.Arguments, "alternate-exchange", "hash-header")
	o.done()
	p.exchanges = append(p.exchanges, exchange{o.origin, x})
}

func (p *parser) readQueue(o *object) {
	q := xargs.Queue{
		Vhost: o.short("vhost"), Name: o.name("name"), Arguments: o.table("arguments"),
		Durable: o.flag("durable", true), AutoDelete: o.flag("auto_delete", false), Exclusive: o.flag("exclusive", false),
	}
	const typeKey = "x-queue-type"
	if q.Arguments[typeKey] == undefined {
		delete(q.Arguments, typeKey)
	}
	switch kind, given := o.queueType("type"), q.Arguments[typeKey]; {
	case kind == "":
	case given == nil:
		q.Arguments[typeKey] = kind
	case given != kind:
		o.failf("type", "is %s, which contradicts %s", kind, typeKey)
	}
	o.checkArguments(q.Arguments, "x-dead-letter-exchange", "x-dead-letter-routing-key")
	for _, key := range slices.Sorted(maps.Keys(q.Arguments)) {
		if strings.HasPrefix(key, "x-") && !xargs.Heeds(key) {
			o.report("arguments."+key, "is kept, but has no effect")
		}
	}
	o.done()
	p.queues = append(p.queues, queue{o.origin, q})
}

// checkArguments checks those that hold a name or a key.
func (o *object) checkArguments(arguments map[string]any, names ...string) {
	copied := object{origin{entry: o.entry, prefix: o.path("arguments") + "."}, o.p, maps.Clone(arguments)}
	for _, name := range names {
		copied.short(name)
	}
}

func (p *parser) readBinding(o *object) {
	o.require("source", "destination_type")
	b := binding{
		origin: o.origin, vhost: o.short("vhost"), source: o.short("source"), destination: o.name("destination"),
		key: o.short("routing_key"), arguments: o.table("arguments"),
	}
	switch o.choice("destination_type", "queue", "exchange") {
	case "":
		o.failf("destination_type", "is empty")
	case "exchange":
		b.toExchange = true
	}
	o.done("properties_key")
	switch {
	case b.source == "" && !b.toExchange && b.key == b.destination: // every queue has this one
	case b.source == "" || b.source == warren.DefaultExchange:
		o.failf("source", "the default exchange cannot be bound")
	case b.toExchange && b.destination == warren.DefaultExchange:
		o.failf("destination", "the default exchange cannot be bound")
	default:
		p.bindings = append(p.bindings, b)
	}
}

// fromPlugin reports whether an exchange type is named as those of plugins are.
func fromPlugin(kind string) bool { return strings.HasPrefix(kind, "x-") }
