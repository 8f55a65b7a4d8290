package definitions_test

import (
	"path/filepath"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/warren/warren"
	"github.com/warren/warren/quorum/raft"
)

func TestDefinitionsHoldAcrossACluster(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, dir, network := t.Context(), t.TempDir(), raft.NewNetwork(1)
		nodes, replicators := map[string]*site{}, map[string]*raft.Replicator{}
		peers := map[string]string{"a": "a", "b": "b", "c": "c"}
		start := func(name string) {
			r := must(raft.New(raft.Config{Node: name, Peers: peers, Network: network}))
			t.Cleanup(func() { _ = r.Close() })
			nodes[name], replicators[name] = siteOf(t, must(warren.Open(ctx, filepath.Join(dir, name), warren.Config{Replicator: r}))), r
		}
		stop := func(name string) {
			require.NoError(t, nodes[name].Close())
			require.NoError(t, replicators[name].Close())
		}
		for name := range peers {
			start(name)
		}

		// Every node loads the file as it starts.
		loaded := make(chan error)
		for _, n := range nodes {
			go func() {
				_, err := n.try(sample("export.json"))
				loaded <- err
			}()
		}
		for range nodes {
			require.NoError(t, <-loaded)
		}

		stop("c")
		nodes["a"].load(`{"policies": [{"vhost": "shop", "name": "one", "pattern": "^payments", "priority": 2, "definition": {"max-length": 1}}]}`)
		start("c")
		for round := range 2 {
			for _, n := range nodes {
				require.NoError(t, n.Cluster().WaitForMajority(ctx))
			}
			for name, n := range nodes {
				assert.Equal(t, "web shop", must(n.Vhost("shop")).Config().Description)
				payments := n.queue("shop", "payments")
				assert.Equal(t, []string{"one", "dead-letters"}, []string{payments.Policy(), n.queue("shop", "eu").Policy()}, name)
				require.NoError(t, payments.PublishBatch(ctx, make([]warren.Message, 3)))
				time.Sleep(time.Second)
				assert.Equal(t, 1, must(payments.Stats(ctx)).Ready, "%s in round %d", name, round)
			}
			for name := range peers {
				stop(name)
			}
			for name := range peers {
				start(name)
			}
		}

		// A node that has only just started checks against what the cluster has.
		_, err := nodes["b"].try(`{"bindings": [{"vhost": "shop", "source": "orders", "destination": "eu", "destination_type": "queue"}]}`)
		assert.NoError(t, err)
	})
}
