package warrentest_test

import (
	"os"
	"path/filepath"
	"testing"

	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/warren/warren"
	"github.com/warren/warren/warrentest"
)

func TestWithDefinitions(t *testing.T) {
	path := filepath.Join(t.TempDir(), "definitions.json")
	require.NoError(t, os.WriteFile(path, []byte(`{
		"users": [{"name": "guest", "password": "changed"}, {"name": "app", "password": "secret"}],
		"vhosts": [{"name": "shop", "default_queue_type": "quorum"}],
		"permissions": [{"user": "app", "vhost": "shop", "configure": "", "write": ".*", "read": ""}],
		"policies": [{"vhost": "shop", "name": "last", "pattern": "", "definition": {"max-length": 1}}],
		"queues": [{"vhost": "shop", "name": "jobs"}]
	}`), 0o600))
	s := warrentest.Start(t, warrentest.WithDefinitions(path))
	s.Restart()
	shop := s.DeclareVhost("shop")
	shop.DeclareQueue("jobs", warrentest.Queue{Durable: true})
	shop.Publish("", warren.Message{RoutingKey: "jobs", Body: []byte("1")}, warren.Message{RoutingKey: "jobs", Body: []byte("2")})
	assert.Equal(t, "2", string(shop.WaitForMessages("jobs", 1)[0].Body))
	for _, url := range []string{shop.URL(), "amqp://app:secret@" + s.Addr() + "/shop"} {
		conn, err := amqp.Dial(url)
		require.NoError(t, err)
		require.NoError(t, conn.Close())
	}
}
