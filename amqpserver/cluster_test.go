package amqpserver_test

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/warren/warren"
	"github.com/warren/warren/quorum/raft"
)

// clusterNode starts three nodes in memory, and returns one.
func clusterNode(t *testing.T, i int) *warren.Broker {
	network, peers := raft.NewNetwork(1), map[string]string{"0": "0", "1": "1", "2": "2"}
	var nodes []*warren.Broker
	for i := range len(peers) {
		r, err := raft.New(raft.Config{Node: fmt.Sprint(i), Peers: peers, Network: network})
		require.NoError(t, err)
		nodes = append(nodes, newBroker(t, warren.Config{Replicator: r}))
	}
	require.NoError(t, nodes[i].Cluster().WaitForMajority(t.Context()))
	return nodes[i]
}
