package warren

import (
	"github.com/warren/warren/internal/envelope"
	"github.com/warren/warren/internal/machine"
)

// A Delivery is a message in the hands of a consumer. Its body and headers belong to the receiver.
// Unless the consumer has AutoAck, it must be settled once: with Ack, Nack, Retry or Reject.
type Delivery struct {
	Message
	// Exchange is where the message was published; it is empty for the default exchange.
	Exchange string
	// Attempt is 1 the first time that the message reaches user code from this queue.
	Attempt int
	// Deaths is the history of a dead letter, latest first.
	Deaths []Death
	// Partition and Offset are the message's place in a stream.
	Partition int
	Offset    int64
	// Redelivered says that user code may have seen the message before.
	Redelivered bool

	settled  bool // guarded by the consumer's lock
	tag      uint64
	appended int64
	host     *host
	consumer *Consumer // nil for a peek
}

// Source returns the queue or stream that delivered the message.
func (d *Delivery) Source() Destination {
	if d.host == nil {
		return nil
	}
	return d.host.handle
}

// A route is how a message came.
type route struct{ exchange, key string }

// open splits an envelope and makes r its route. That allocates nothing if it came the same way as the last.
func (r *route) open(v *envelope.View, data []byte) {
	if v.Open(data); string(v.Exchange) != r.exchange {
		r.exchange = string(v.Exchange)
	}
	if string(v.RoutingKey) != r.key {
		r.key = string(v.RoutingKey)
	}
}

func newDelivery(h *host, from *machine.Delivery, last *route) *Delivery {
	var v envelope.View
	d := new(Delivery)
	d.label(h, from, &v, last)
	d.fill(&v)
	return d
}

// label sets what takes no copying, and leaves the rest in v for fill.
func (d *Delivery) label(h *host, from *machine.Delivery, v *envelope.View, r *route) {
	r.open(v, from.Data)
	d.host, d.tag, d.Attempt, d.Redelivered = h, from.Tag, int(from.Attempts)+1, from.Redelivered
	d.Partition, d.Offset, d.appended = int(from.Partition), from.Offset, from.Time
	d.Exchange, d.RoutingKey = r.exchange, r.key
	if from.Private && len(v.Body) > 0 {
		d.Body, v.Body = v.Body, nil
	}
}

func (d *Delivery) fill(v *envelope.View) {
	if deaths := d.setContent(v); len(deaths) > 0 {
		d.Deaths = publicDeaths(deaths)
	}
}
