package warren

import (
	"context"
	"errors"
	"math"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/warren/warren/internal/machine"
	"github.com/warren/warren/internal/replicated"
)

// A feed stands between a consumer and a replicated host. It reads from this node's
// machine or polls another's, and subscribes again if the group has given the consumer up.
// Its methods need the consumer's lock.
type feed struct {
	replica  *replica
	consumer *Consumer
	id       uint64       // of the present subscription
	base     uint64       // added to its tags, so that the consumer's keep rising
	told     uint64       // the last tag that has been reported as reaching user code
	counted  *atomic.Bool // if not nil, the buffer waits until this is set

	mu       sync.Mutex
	barriers int    // commands on their way that may take deliveries back
	index    uint64 // of the last such command
	poller
}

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
	translated, news := f.translate(cmd), len(cmd.Settlements)+int(max(cmd.Tag, f.told)-f.told)
	f.told = max(f.told, cmd.Tag)
	if cmd.Kind == machine.Settle && done == nil && f.replica.postpone(translated, max(news, 1), &f.consumer.spec) {
		return nil
	}
	request := &replicated.Request{Commands: []machine.Command{translated}}
	if cmd.Kind == machine.Settle {
		return f.replica.request(request, awaited, done)
	}
	f.mu.Lock()
	f.barriers++
	f.dropPoll()
	f.mu.Unlock()
	id, after, leaving := f.id, f.fetched(), f.consumer.left || f.consumer.canceled
	return f.replica.request(request, awaited, func(r *replicated.Response) {
		f.mu.Lock()
		f.barriers, f.index = f.barriers-1, max(f.index, r.Index)
		if f.barriers == 0 && r.Err == nil && !leaving && !f.replica.isLocal() {
			f.poll(id, after)
		}
		f.mu.Unlock()
		if done != nil {
			done(r)
		}
		f.consumer.wake()
	})
}

// start reports that the consumer's buffer is about to reach user code. A message that kills the
// process does so before the group hears of that, and would never run out of attempts. It does come
// back redelivered, so such messages wait for the group's answer.
func (f *feed) start(cmd *machine.Command) {
	c, limited := f.consumer, f.replica.host.rules.Load().machine.MaxAttempts != machine.Never
	if f.counted = nil; !limited || c.cfg.Notify != nil || c.cfg.OnDemand || !slices.ContainsFunc(c.buffer, func(d machine.Delivery) bool { return d.Redelivered }) {
		f.send(cmd, false, nil)
		return
	}
	counted := new(atomic.Bool)
	f.counted = counted
	f.send(cmd, false, func(*replicated.Response) {
		counted.Store(true)
		c.wake()
	})
}

// started reports whether the buffer may be handed over.
func (f *feed) started() bool {
	if f.counted != nil && f.counted.Load() {
		f.counted, f.consumer.filledAt = nil, f.replica.cluster.broker.clock.Now()
	}
	return f.counted == nil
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
func (f *feed) fetch(dst []machine.Delivery, limit machine.Limit) ([]machine.Delivery, error) {
	first := len(dst)
	dst, err := f.take(dst, limit)
	if errors.Is(err, machine.ErrNoConsumer) {
		f.resubscribe()
		return dst, nil
	}
	for i := first; i < len(dst); i++ {
		dst[i].Tag += f.base
	}
	return dst, err
}

// fetched returns the last tag that the consumer has fetched, as the group knows it.
func (f *feed) fetched() uint64 { return max(f.consumer.fetched, f.base) - f.base }

func (f *feed) take(dst []machine.Delivery, limit machine.Limit) ([]machine.Delivery, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.barriers > 0 {
		return dst, nil
	}
	if len(f.polled) > 0 {
		return f.takePolled(dst, limit), nil
	}
	if err := f.pollErr; err != nil {
		f.pollErr = nil
		return dst, err
	}
	a := f.replica.answerHere(&query{kind: queryFetch, index: f.index, consumer: f.id, after: f.fetched(), limit: limit}, dst)
	if !a.given {
		f.poll(f.id, f.fetched())
		return dst, nil
	}
	if f.dropPoll(); a.err != nil {
		return dst, f.replica.explain(a.err, true)
	}
	return a.deliveries, nil
}

// collect brings all that a consumer has pulled within reach of fetch. It lets go of the consumer's lock while it waits.
func (f *feed) collect(ctx context.Context) error {
	c := f.consumer
	f.mu.Lock()
	q := query{kind: queryFetch, index: f.index, consumer: f.id, after: f.fetched()}
	f.mu.Unlock()
	q.limit = machine.Limit{Count: math.MaxInt, Bytes: maxPeekBytes}
	c.mu.Unlock()
	a := f.replica.query(ctx, &q)
	if c.mu.Lock(); c.left {
		return c.err()
	}
	if a.err == nil {
		f.mu.Lock()
		f.dropPoll()
		f.keep(a.deliveries)
		f.mu.Unlock()
	} else if !errors.Is(a.err, machine.ErrNoConsumer) {
		return a.err
	}
	return nil
}
