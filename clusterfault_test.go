package warren_test

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/warren/warren"
)

// These are the faults that seeded runs have found, each reduced to its cause.

func TestClusterChangeThatStandsIsNotReportedAsRefused(t *testing.T) {
	inCluster(t, func(t *testing.T, _ *testCluster, a, _, c *clusterNode) {
		q, s := a.queue("q", warren.QueueConfig{}), a.stream("s", warren.StreamConfig{})
		require.NoError(t, q.SetReplicas(a.ctx, "b", "c"))
		require.NoError(t, s.SetReplicas(a.ctx, "b", "c"))
		c.kill()
		a.pass(2 * time.Second)

		_, err := a.v.EnsureQueue(within(t, time.Second), "q", warren.QueueConfig{MaxLength: 5})
		require.ErrorIs(t, err, context.DeadlineExceeded)
		assert.ErrorIs(t, err, warren.ErrUncertain)
		assert.Equal(t, 5, q.Config().MaxLength)
		_, err = a.v.EnsureStream(within(t, time.Second), "s", warren.StreamConfig{MaxBytes: 5})
		assert.ErrorIs(t, err, warren.ErrUncertain)
	})
}
