package warren

import (
	"context"
	"errors"
	"math"
	"math/rand/v2"
	"slices"
	"sync"

	"github.com/warren/warren/internal/machine"
	"github.com/warren/warren/internal/replicated"
)

// A feed stands between a consumer and a replicated host. It reads from this node's
// machine or polls another's, and subscribes again if the group has given the consumer up.
// Its methods need the consumer's lock.
type feed struct {
	replica  *replica
	consumer *Consumer
	id       uint64 // of the present subscription
	base     uint64 // added to its tags, so that the consumer's keep rising

	mu       sync.Mutex
	barriers int    // commands on their way that may take deliveries back
	index    uint64 // of the last such command
	polled   answer // from another node, not yet taken
	stopPoll context.CancelFunc
}

// pollLimit bounds what one poll brings.
var pollLimit = machine.Limit{Count: readAhead, Bytes: 4 << 20}

// newFeed needs the host's lock.
func (r *replica) newFeed(c *Consumer) *feed {
	f := &feed{replica: r, consumer: c}
	f.register()
	return f
}

func (f *feed) register() {
	r := f.replica
	if r.feeds == nil {
		r.feeds = map[uint64]*feed{}
	}
	delete(r.feeds, f.id)
	f.id = rand.Uint64() | 1
	r.feeds[f.id] = f
}

func (r *replica) feedOf(consumer uint64) *feed {
	r.host.mu.Lock()
	defer r.host.mu.Unlock()
	if c := r.host.consumers[consumer]; c != nil {
		return c.feed
	}
	return nil
}

// translate returns cmd as the group is to see it. Settlements from an earlier subscription are left out.
func (f *feed) translate(cmd *machine.Command) machine.Command {
	out := *cmd
	if out.Consumer = f.id; f.base > 0 {
		out.Tag, out.Settlements = max(cmd.Tag, f.base)-f.base, nil
		for _, s := range cmd.Settlements {
			if s.Tag > f.base {
				s.Tag -= f.base
				out.Settlements = append(out.Settlements, s)
			}
		}
	}
	return out
}

func (f *feed) send(cmd *machine.Command, awaited bool, done func(*replicated.Response)) *submission {
	request := &replicated.Request{Commands: []machine.Command{f.translate(cmd)}}
	if cmd.Kind == machine.Settle {
		return f.replica.request(request, awaited, done)
	}
	f.mu.Lock()
	f.barriers++
	f.dropPoll()
	f.mu.Unlock()
	return f.replica.request(request, awaited, func(r *replicated.Response) {
		f.mu.Lock()
		f.barriers, f.index = f.barriers-1, max(f.index, r.Index)
		f.mu.Unlock()
		if done != nil {
			done(r)
		}
		f.consumer.wake()
	})
}

func (f *feed) dropPoll() {
	if f.polled = (answer{}); f.stopPoll != nil {
		f.stopPoll()
		f.stopPoll = nil
	}
}

// ask lets go of the consumer's lock while it waits.
func (f *feed) ask(ctx context.Context, cmd *machine.Command) (int, error) {
	c, kind := f.consumer, cmd.Kind
	if err := f.replica.usable(); err != nil {
		return 0, err
	}
	call := newCall(func(done func(*replicated.Response)) *submission { return f.send(cmd, true, done) })
	c.mu.Unlock()
	r := call.wait(ctx)
	if c.mu.Lock(); c.left {
		return 0, c.err()
	}
	if kind != machine.Subscribe && errors.Is(r.Err, machine.ErrNoConsumer) {
		f.resubscribe()
		return f.ask(ctx, c.command(kind))
	}
	return r.Count, r.Err
}

// resubscribe carries on after the group has taken the consumer's node for lost, and requeued what it held.
func (f *feed) resubscribe() {
	c, h := f.consumer, f.replica.host
	if h.stream != nil {
		c.spec.Resume = f.id
	}
	h.mu.Lock()
	f.register()
	h.mu.Unlock()
	f.base = c.fetched
	f.send(&machine.Command{Kind: machine.Subscribe, Spec: &c.spec}, false, func(r *replicated.Response) {
		if r.Err != nil {
			c.end(r.Err)
		}
	})
}

// fetch is host.fetch. If it finds nothing, the consumer is woken when it should look again.
func (f *feed) fetch(dst []machine.Delivery, after uint64, limit machine.Limit) ([]machine.Delivery, error) {
	first := len(dst)
	dst, err := f.take(dst, max(after, f.base)-f.base, limit)
	if errors.Is(err, machine.ErrNoConsumer) {
		f.resubscribe()
		return dst, nil
	}
	for i := first; i < len(dst); i++ {
		dst[i].Tag += f.base
	}
	return dst, err
}

func (f *feed) take(dst []machine.Delivery, after uint64, limit machine.Limit) ([]machine.Delivery, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.barriers > 0 {
		return dst, nil
	}
	q, polled := query{kind: queryPoll, index: f.index, consumer: f.id, after: after, limit: limit}, &f.polled
	for len(polled.deliveries) > 0 && polled.deliveries[0].Tag <= after {
		polled.deliveries = polled.deliveries[1:]
	}
	if len(polled.deliveries) == 0 {
		if err := polled.err; err != nil {
			polled.err = nil
			return dst, err
		}
		if a := f.replica.answerHere(&q, dst); a.given {
			if f.dropPoll(); a.err != nil {
				return dst, f.replica.explain(a.err, true)
			}
			return a.deliveries, nil
		}
	}
	for ; len(polled.deliveries) > 0 && limit.Count > 0 && limit.Bytes > 0; polled.deliveries = polled.deliveries[1:] {
		d := polled.deliveries[0]
		dst, q.after = append(dst, d), d.Tag
		limit.Count, limit.Bytes = limit.Count-1, limit.Bytes-len(d.Data)
	}
	if len(polled.deliveries) == 0 && f.stopPoll == nil && !f.consumer.cfg.OnDemand {
		f.poll(q)
	}
	return dst, nil
}

// poll needs f.mu.
func (f *feed) poll(q query) {
	b := f.replica.cluster.broker
	ctx, cancel := context.WithCancel(b.running)
	f.polled, f.stopPoll, q.limit = answer{}, cancel, pollLimit
	b.spawn(func() {
		defer cancel()
		a := f.replica.query(ctx, &q)
		f.mu.Lock()
		if ctx.Err() == nil {
			f.polled, f.stopPoll = a, nil
		}
		f.mu.Unlock()
		f.consumer.wake()
	})
}

// collect brings all that a consumer has pulled within reach of fetch. It lets go of the consumer's lock while it waits.
func (f *feed) collect(ctx context.Context) error {
	c := f.consumer
	f.mu.Lock()
	q := query{kind: queryFetch, index: f.index, consumer: f.id, after: max(c.fetched, f.base) - f.base}
	f.mu.Unlock()
	q.limit = machine.Limit{Count: math.MaxInt, Bytes: maxPeekBytes}
	c.mu.Unlock()
	a := f.replica.query(ctx, &q)
	if c.mu.Lock(); c.left {
		return c.err()
	}
	if a.err == nil {
		f.mu.Lock()
		f.polled.deliveries = slices.Clip(a.deliveries)
		f.mu.Unlock()
	} else if !errors.Is(a.err, machine.ErrNoConsumer) {
		return a.err
	}
	return nil
}
