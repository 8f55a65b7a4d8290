package warren

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/warren/warren/internal/machine"
	"github.com/warren/warren/internal/replicated"
	"github.com/warren/warren/quorum"
)

// A replica is a host's part in a cluster. Every node has one for every host, to send
// commands to its group; only on the group's members does it have a machine.
type replica struct {
	outbound
	host   *host
	origin replicated.Owner // who declared it
	wanted int              // replicas; 0 if it lives on one node

	// A node sends the settings as it knows them ahead of its first command, and after each change.
	settings atomic.Pointer[replicated.Request]
	order    sync.Mutex
	sent     *replicated.Request
	sentTo   uint64 // the group's generation
	deferred deferred

	// Guarded by the host's lock.
	local     *localReplica // nil unless this node is a member
	leading   bool
	following bool                     // a goroutine is carrying out the leader's effects
	feeds     map[uint64]*feed         // by the ID that the group knows them by
	watchers  map[uint64]chan struct{} // other nodes' consumers that wait for deliveries
	progress  chan struct{}            // closed when the machine has moved on
}

// newReplica needs the topology's lock.
func newReplica(h *host, s *step) *replica {
	r := &replica{host: h, wanted: s.replicas(), origin: replicated.Owner{Node: s.Node, Incarnation: s.Incarnation}}
	r.cluster, r.group = h.vhost.broker.cluster, quorum.GroupID(h.id)
	r.deferred.backstop.Fire = r.flush
	r.noteSettings()
	return r
}

// noteSettings needs the topology's lock.
func (r *replica) noteSettings() {
	if old, cfg := r.settings.Load(), &r.host.rules.Load().machine; old == nil || *old.Config != *cfg {
		r.settings.Store(&replicated.Request{Config: cfg, Revision: r.cluster.revision})
	}
}

// sendSettings needs r.order.
func (r *replica) sendSettings() {
	if latest, to := r.settings.Load(), r.generation(); r.sent != latest || r.sentTo != to {
		r.sent, r.sentTo = latest, to
		r.submit(latest.Encode(), false, nil)
	}
}

// generation grows when the group starts again empty, having lost all its members.
func (r *replica) generation() uint64 {
	p, _ := r.cluster.replicator.Placement(r.group) // fails only once the host has gone
	return p.Generation
}

// A generation goes above this bit of a group's indexes, so that they keep rising, and of its
// name as a source of dead letters, whose numbers start again.
const generationShift = 44

// configure has a leader send settings that its group lacks, since no other node may have a command to send.
func (r *replica) configure() {
	r.host.mu.Lock()
	stale := r.leading && r.local != nil && (r.local.Machine == nil || r.local.Config != *r.settings.Load().Config)
	r.host.mu.Unlock()
	if stale {
		r.order.Lock()
		defer r.order.Unlock()
		r.sendSettings()
	}
}

// request submits to the group. It never blocks, but the host must not be locked.
func (r *replica) request(request *replicated.Request, awaited bool, done func(*replicated.Response)) *submission {
	command, report := request.Encode(), done
	if done != nil {
		report = func(response *replicated.Response) {
			if response.Err != nil {
				response.Err = r.explain(response.Err, response.Index != 0)
			}
			done(response)
		}
	}
	r.order.Lock()
	r.sendDeferred()
	r.sendSettings()
	s := r.submit(command, awaited, report)
	r.order.Unlock()
	if awaited {
		if err := r.unavailable(); err != nil {
			s.abandon(err)
		}
	}
	return s
}

// settle waits until all that this node has for the group is answered.
func (r *replica) settle(ctx context.Context) error {
	r.flush()
	return r.outbound.settle(ctx)
}

// explain names the host in an error that came from its machine, or says that it has gone.
func (r *replica) explain(err error, fromMachine bool) error {
	switch {
	case errors.Is(err, replicated.ErrSealed), errors.Is(err, quorum.ErrNoGroup):
		return r.host.fault(ErrNotFound)
	case fromMachine:
		return r.host.fault(err)
	}
	return err
}

func (r *replica) call(request *replicated.Request) call {
	return newCall(func(done func(*replicated.Response)) *submission { return r.request(request, true, done) })
}

// usable returns why nothing should be sent.
func (r *replica) usable() error {
	if err := r.host.usable(); err != nil {
		return err
	}
	return r.unavailable()
}

// send is host.send in a cluster.
func (r *replica) send(cmd *machine.Command) {
	cmd.Now = r.cluster.broker.clock.Now()
	if cmd.Consumer == 0 {
		r.request(&replicated.Request{Commands: []machine.Command{*cmd}}, false, nil)
	} else if f := r.feedOf(cmd.Consumer); f != nil {
		f.send(cmd, false, nil)
	}
}

// ask is host.ask in a cluster, for a command that is not a consumer's.
func (r *replica) ask(ctx context.Context, cmd *machine.Command) (int, error) {
	if err := r.usable(); err != nil {
		return 0, err
	}
	response := r.call(&replicated.Request{Commands: []machine.Command{*cmd}}).wait(ctx)
	if response.Err == nil && (cmd.Kind == machine.Pause || cmd.Kind == machine.Resume) {
		r.notePaused(cmd.Kind == machine.Pause)
	}
	return response.Count, response.Err
}

// delete has the group agree first, so that no message is confirmed between the check of the conditions and the end.
func (r *replica) delete(ctx context.Context, s *step) (int, error) {
	count, err := r.ask(ctx, &machine.Command{Kind: machine.Delete, IfUnused: s.IfUnused, IfEmpty: s.IfEmpty})
	if err != nil && !errors.Is(err, ErrNotFound) && (s.IfUnused || s.IfEmpty || !errors.Is(err, ErrUnavailable)) {
		return 0, err
	}
	if dropped := r.drop(ctx); dropped != nil {
		return 0, uncertain(dropped) // a sealed group's leader finishes the job
	}
	if errors.Is(err, ErrNotFound) {
		return 0, err
	}
	return count, nil
}

// deleterTime is how long a leader leaves a sealed group to the node that asked for its deletion.
const deleterTime = 5 * time.Second

// finishDeleting is a sealed group's leader's part. Dropping the host at once would destroy
// the group, and with it the answer that a caller of Delete is waiting for.
func (r *replica) finishDeleting(ctx context.Context) {
	h := r.host
	patience, cancel := context.WithTimeout(ctx, deleterTime)
	defer cancel()
	h.mu.Lock()
	for r.local != nil && r.local.deleted && patience.Err() == nil {
		progress := r.watch(false, 0)
		h.mu.Unlock()
		_ = r.cluster.broker.wait(patience, progress)
		h.mu.Lock()
	}
	present := r.local != nil
	r.following = false
	h.mu.Unlock()
	if present {
		_ = r.drop(ctx) // fails only if this node is closing, and then the next leader does it
	}
}

// drop takes the host out of the topology, unless another node has.
func (r *replica) drop(ctx context.Context) error {
	h := r.host
	_, err := h.vhost.change(ctx, &step{Op: opDrop, ID: h.id, Name: h.name})
	if errors.Is(err, ErrNotFound) {
		return r.cluster.WaitForMajority(ctx)
	}
	return err
}
