package raft

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/anishathalye/porcupine"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/warren/warren/quorum"
	"github.com/warren/warren/quorum/internal/rig"
)

var (
	faultSeeds = flag.Int("faults.seeds", 4, "how many seeds TestFaults runs")
	firstSeed  = flag.Int("faults.first", 1, "the first seed that TestFaults runs")
)

// TestFaults has clients write and read while the cluster is mistreated, and then
// checks what they saw. A seed fixes the faults, but not the order in which goroutines run.
func TestFaults(t *testing.T) {
	for seed := *firstSeed; seed < *firstSeed+*faultSeeds; seed++ {
		t.Run(fmt.Sprint("seed=", seed), func(t *testing.T) {
			var histories map[quorum.GroupID][]porcupine.Operation
			synctest.Test(t, func(t *testing.T) { histories = newTrial(t, uint64(seed)).run() })
			for group, history := range histories {
				assert.Equal(t, porcupine.Ok, porcupine.CheckOperationsTimeout(register, history, time.Minute), "group %d", group)
			}
		})
	}
}

// register is a ledger seen as its last record. An input is a record to write, or
// empty for a read. An output is the record before, or nil if it never came.
var register = porcupine.Model{
	Init: func() any { return "" },
	Step: func(state, input, output any) (bool, any) {
		ok := output == nil || output == state
		if input == "" {
			return ok, state
		}
		return ok, input
	},
}

// The groups that clients use are Topology and those after it.
const trialGroups = 4

type trial struct {
	*world
	t       *testing.T
	cluster *rig.Cluster
	rand    *rand.Rand
	members []string // of the cluster, running or not
	drives  map[string]*drive
	added   int
	scratch quorum.GroupID // the last group that was made only to be destroyed

	clock atomic.Int64 // orders calls and returns, which fake time does not
	mu    sync.Mutex
	calls []*call
}

type call struct {
	group      quorum.GroupID
	submitter  *rig.Node
	record     string
	start, end int64
	result     string
	err        error
	withdrawn  bool
}

func newTrial(t *testing.T, seed uint64) *trial {
	r := &trial{t: t, rand: rand.New(rand.NewPCG(seed, 1)), scratch: trialGroups, drives: map[string]*drive{}}
	r.members = []string{"a", "b", "c", "d", "e"}[:3+2*bit(seed%4 == 0)]
	r.world = newWorld(t, slices.Clone(r.members)...)
	r.Network = NewNetwork(seed)
	r.adjust = func(n *Replicator) { n.limits, r.drives[n.config.Node] = tinyLimits, newDrive(t, n) }
	r.cluster = r.start()
	r.cluster.Create(1, r.members...)
	r.cluster.Create(2, "c", "b", "a")
	r.cluster.Create(3, "b")
	return r
}

func (r *trial) run() map[quorum.GroupID][]porcupine.Operation {
	ctx, stop := context.WithCancel(context.Background())
	var clients sync.WaitGroup
	defer clients.Wait()
	defer stop()
	for id := range 8 {
		random := rand.New(rand.NewPCG(r.rand.Uint64(), 2))
		clients.Go(func() { r.client(ctx, id, random) })
	}
	faults := []func(){
		r.partition, r.partition, r.cutOneWay, r.mistreatPackets, r.mistreatPackets, r.Heal, r.Heal, r.Heal,
		r.crash, r.crash, r.shutDown, r.breakDisk, r.cutPower, r.cutPower, r.restart, r.restart, r.restart, r.restart, r.restart,
		r.moveGroup, r.moveGroup, r.churnGroups, r.changeNodes,
	}
	for range 30 {
		pick(r.rand, faults)()
		time.Sleep(time.Duration(r.rand.ExpFloat64() * float64(400*time.Millisecond)))
	}
	r.repair()
	stop()
	clients.Wait()
	return r.account()
}

func pick[T any](random *rand.Rand, items []T) T { return items[random.IntN(len(items))] }

// client sends short bursts through any node, and waits a while for their answers.
func (r *trial) client(ctx context.Context, id int, random *rand.Rand) {
	for serial := 0; sleep(ctx, time.Duration(random.IntN(200))*time.Millisecond); {
		running := r.cluster.Running()
		if len(running) == 0 {
			continue
		}
		n, group := pick(random, running), quorum.GroupID(id%trialGroups)
		var last *call
		var submission quorum.Submission
		answered := make(chan struct{}, 3)
		burst := 1 + random.IntN(cap(answered))
		for range burst {
			c, command := &call{group: group, submitter: n}, rig.Read()
			if serial++; random.IntN(4) > 0 {
				c.record = fmt.Sprintf("%d.%d", id, serial)
				command = rig.Padded(c.record, random.IntN(600))
			}
			r.mu.Lock() // The list must be in the order of the calls to Submit.
			r.calls, c.start, last = append(r.calls, c), r.clock.Add(1), c
			submission = n.Submit(group, command, func(result []byte, err error) {
				c.result, c.err, c.end = string(result), err, r.clock.Add(1)
				answered <- struct{}{}
			})
			r.mu.Unlock()
		}
		for range burst {
			select {
			case <-answered:
			case <-time.After(time.Second):
				last.withdrawn = submission.Withdraw()
			}
		}
	}
}

func (r *trial) someMembers() []string {
	names := slices.Clone(r.members)
	r.rand.Shuffle(len(names), func(i, j int) { names[i], names[j] = names[j], names[i] })
	return names[:1+r.rand.IntN(len(names))]
}

func (r *trial) partition() {
	side := r.someMembers()
	r.Heal()
	r.Partition(side, slices.DeleteFunc(slices.Clone(r.members), func(name string) bool { return slices.Contains(side, name) }))
}

func (r *trial) cutOneWay() {
	from := pick(r.rand, r.members)
	for _, to := range r.someMembers() {
		r.Cut(from, to)
	}
}

func (r *trial) mistreatPackets() {
	r.SetFaults(Faults{
		Drop:   pick(r.rand, []float64{0, 0.02, 0.1, 0.25}),
		Repeat: pick(r.rand, []float64{0, 0.05, 0.3}),
		Delay:  time.Duration(pick(r.rand, []int{0, 2, 20, 150})) * time.Millisecond,
	})
}

func (r *trial) withNode(f func(n *rig.Node)) {
	if n := r.cluster.Node(pick(r.rand, r.members)); n != nil {
		f(n)
	}
}

func (r *trial) briefly() context.Context {
	ctx, cancel := context.WithTimeout(context.Background(), time.Duration(r.rand.IntN(1500))*time.Millisecond)
	r.t.Cleanup(cancel)
	return ctx
}

func (r *trial) crash() { r.withNode(func(n *rig.Node) { r.stop(n.Name) }) }

func (r *trial) shutDown() {
	r.withNode(func(n *rig.Node) {
		_ = n.Shutdown(r.briefly()) // The hand-over may be cut short.
		r.stop(n.Name)
	})
}

func (r *trial) stop(name string) {
	r.cluster.Stop(name)
	r.drives[name].unplug()
}

func (r *trial) breakDisk() { r.drives[pick(r.rand, r.members)].failAfter(1+r.rand.IntN(20), nil) }

// cutPower may strike every node at nearly the same moment.
func (r *trial) cutPower() {
	for _, name := range r.someMembers() {
		r.drives[name].failAfter(1+r.rand.IntN(20), rand.New(rand.NewPCG(r.rand.Uint64(), 3)))
	}
}

func (r *trial) restart() { r.revive(r.someMembers()) }

func (r *trial) revive(names []string) {
	for _, name := range names {
		if r.drives[name].disarm() && r.cluster.Node(name) != nil {
			r.stop(name)
		}
		if r.cluster.Node(name) == nil {
			r.cluster.Start(name)
		}
	}
}

func (r *trial) moveGroup() {
	r.withNode(func(n *rig.Node) {
		_ = n.SetMembers(r.briefly(), quorum.GroupID(1+r.rand.IntN(trialGroups-1)), r.someMembers()) // It may go on later.
	})
}

func (r *trial) churnGroups() {
	r.withNode(func(n *rig.Node) {
		n.Send(quorum.Topology, rig.Destroy(r.scratch))
		r.scratch++
		n.Send(quorum.Topology, rig.Create(r.scratch, r.someMembers()...)).Finished(time.Second)
		n.Send(r.scratch, rig.Keep(3000))
	})
}

func (r *trial) repair() {
	r.Heal()
	r.SetFaults(Faults{})
	r.revive(r.members)
	for _, n := range r.cluster.Running() {
		require.NoError(r.t, n.Barrier(r.cluster.Context()))
	}
}

// changeNodes adds, removes or replaces a node of a whole cluster, on a poor network.
func (r *trial) changeNodes() {
	r.repair()
	name := pick(r.rand, r.members)
	rest := slices.DeleteFunc(slices.Clone(r.members), func(other string) bool { return other == name })
	operator, ctx := r.cluster.Node(pick(r.rand, rest)), r.cluster.Context()
	poor := Faults{Drop: 0.02, Repeat: 0.05, Delay: 10 * time.Millisecond}
	switch choice := r.rand.IntN(3); {
	case choice == 0 && len(r.members) < 5:
		r.added++
		name = fmt.Sprint("n", r.added)
		r.members = append(r.members, name)
	case choice == 1 && len(r.members) > 3:
		r.SetFaults(poor)
		require.NoError(r.t, operator.RemoveNode(ctx, name))
		r.stop(name)
		r.members = rest
		return
	default: // Only a group with a majority elsewhere survives the loss of a disk.
		for group := range r.scratch {
			if err := operator.SetMembers(ctx, group+1, append([]string{name}, rest[:2]...)); err != nil {
				require.ErrorIs(r.t, err, quorum.ErrNoGroup)
			}
		}
		r.stop(name)
		r.Wipe(name)
	}
	r.SetFaults(poor)
	r.cluster.Start(name)
	require.NoError(r.t, operator.AddNode(ctx, name, name))
}

// account checks every record against the replicas, and returns the clients' histories.
func (r *trial) account() map[quorum.GroupID][]porcupine.Operation {
	position := map[string]int{}
	for group := range quorum.GroupID(trialGroups) {
		for _, n := range r.cluster.Running() {
			n.Must(group, rig.Read()) // It is answered after all that the node submitted before.
		}
		n := r.cluster.Running()[0]
		require.NoError(r.t, inner(n).awaitSettled(r.cluster.Context(), group))
		placed, err := n.Placement(group)
		require.NoError(r.t, err)
		n.Must(group, rig.Write("end"))
		var records []string
		r.cluster.Await("the last record", func() bool {
			records = r.cluster.Node(placed.Members[0]).Records(group)
			return slices.Contains(records, "end")
		})
		r.cluster.Converge(group, records, placed.Members...)
		for i, record := range records[:len(records)-1] {
			require.Zero(r.t, position[record], "%s was applied twice", record)
			position[record] = i + 1
		}
	}

	type stream struct {
		submitter *rig.Node
		group     quorum.GroupID
	}
	reached, histories, confirmed := map[stream]int{}, map[quorum.GroupID][]porcupine.Operation{}, 0
	for _, c := range r.calls {
		at, from := position[c.record], stream{c.submitter, c.group}
		operation := porcupine.Operation{Input: c.record, Call: c.start, Output: c.result, Return: c.end}
		switch {
		case c.withdrawn || c.err != nil && !errors.Is(c.err, quorum.ErrUncertain):
			require.Zero(r.t, at, "%s took effect though it failed with %v", c.record, c.err)
			continue
		case c.err != nil && at == 0:
			continue
		case c.err != nil:
			operation.Output, operation.Return = nil, math.MaxInt64
		default:
			require.NotZero(r.t, c.end, "a submission got no answer")
			require.True(r.t, c.record == "" || at != 0, "%s was confirmed and lost", c.record)
			confirmed++
		}
		if at != 0 {
			require.Greater(r.t, at, reached[from], "%s overtook an earlier command", c.record)
			reached[from] = at
		}
		histories[c.group] = append(histories[c.group], operation)
	}
	require.Positive(r.t, confirmed)
	r.t.Logf("%d of %d commands confirmed, %d elections", confirmed, len(r.calls), r.cluster.Elections.Load())
	return histories
}
