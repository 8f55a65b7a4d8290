package definitions_test

import (
	"fmt"
	"strconv"
	"testing"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// The answers in this file are RabbitMQ 4.2.5's. See the flags in peer_test.go for asking it again.

// kept publishes 1 to 5 to q, and returns what it then holds.
func kept(p *peer) (bodies string) {
	for i := range 5 {
		p.send("", "q", amqp.Publishing{Body: []byte(strconv.Itoa(i + 1))})
	}
	for d, ok := p.get("q"); ok; d, ok = p.get("q") {
		bodies += string(d.Body)
	}
	return bodies
}

// arrival returns which of the queues a and b has a message, and its routing key.
func arrival(p *peer) string {
	for _, queue := range []string{"a", "b"} {
		if d, ok := p.get(queue); ok {
			return queue + " " + d.RoutingKey
		}
	}
	return "nowhere"
}

func rejected(p *peer) string {
	p.send("", "q", amqp.Publishing{})
	d, _ := p.get("q")
	require.NoError(p.t, d.Reject(false))
	return arrival(p)
}

func displaced(p *peer) string { return kept(p) + ", " + arrival(p) }

func deliveries(p *peer) string {
	p.send("", "q", amqp.Publishing{})
	for n := range 25 {
		d, ok := p.get("q")
		if !ok {
			return strconv.Itoa(n)
		}
		require.NoError(p.t, d.Reject(true))
	}
	return "endless"
}

func requeuedOrder(p *peer) string {
	p.send("", "q", amqp.Publishing{Body: []byte("front")})
	p.send("", "q", amqp.Publishing{Body: []byte("back")})
	d, _ := p.get("q")
	require.NoError(p.t, d.Reject(true))
	d, _ = p.get("q")
	return string(d.Body)
}

func lifetime(p *peer) string {
	p.send("", "q", amqp.Publishing{})
	p.pass(400 * time.Millisecond)
	if _, ok := p.get("q"); ok {
		return "long"
	}
	return "short"
}

func unused(p *peer) string {
	p.pass(8 * time.Second) // RabbitMQ looks at a quorum queue every five
	if _, err := p.QueueDeclarePassive("q", true, false, false, false, nil); err != nil {
		return "deleted"
	}
	return "there"
}

// strategy tells by whether dead letters with no target come to fill the queue.
func strategy(p *peer) string {
	for range 4 {
		if !p.send("", "q", amqp.Publishing{}) {
			return "at-least-once"
		}
		d, _ := p.get("q")
		require.NoError(p.t, d.Reject(false))
		p.settle()
	}
	return "at-most-once"
}

const targets = `{
	"exchanges": [{"name": "a", "type": "fanout"}, {"name": "b", "type": "fanout"}],
	"queues": [{"name": "a"}, {"name": "b"}],
	"bindings": [
		{"source": "a", "destination": "a", "destination_type": "queue", "routing_key": ""},
		{"source": "b", "destination": "b", "destination_type": "queue", "routing_key": ""}
	]}`

func policyOn(pattern, name string, priority int, definition string) string {
	return fmt.Sprintf(`{"name": %q, "pattern": %q, "priority": %d, "definition": {%s}}`, name, pattern, priority, definition)
}

func TestPrecedence(t *testing.T) {
	type args = amqp.Table
	const (
		lacked = "-" // the type refuses the arguments
		full   = `"max-length": 1, "dead-letter-exchange": "missing", `
	)
	for _, c := range []struct {
		name            string
		arguments       args
		policy          string
		ask             func(*peer) string
		classic, quorum string
	}{
		{"length alone", nil, `"max-length": 2`, kept, "45", "45"},
		{"length zero", nil, `"max-length": 0`, kept, "", ""},
		{"lower length in policy", args{"x-max-length": 3}, `"max-length": 2`, kept, "45", "45"},
		{"lower length in argument", args{"x-max-length": 1}, `"max-length": 2`, kept, "5", "5"},
		{"lower bytes in policy", args{"x-max-length-bytes": 3}, `"max-length-bytes": 2`, kept, "45", "45"},
		{"lower bytes in argument", args{"x-max-length-bytes": 1}, `"max-length-bytes": 2`, kept, "5", "5"},
		{"overflow alone", args{"x-max-length": 2}, `"overflow": "reject-publish"`, kept, "12", "123"},
		{"overflow against drop-head", args{"x-max-length": 2, "x-overflow": "drop-head"}, `"overflow": "reject-publish"`, kept, "45", "123"},
		{"overflow against reject", args{"x-max-length": 2, "x-overflow": "reject-publish"}, `"overflow": "drop-head"`, kept, "12", "45"},
		{"overflow for the policy's length", args{"x-overflow": "reject-publish"}, `"max-length": 2`, kept, "12", "123"},
		{"overflow to dead letters", nil, `"max-length": 2, "overflow": "reject-publish-dlx", "dead-letter-exchange": "a"`, displaced, "12, a q", "45, a q"},
		{"lower TTL in policy", args{"x-message-ttl": 60000}, `"message-ttl": 50`, lifetime, "short", "short"},
		{"lower TTL in argument", args{"x-message-ttl": 50}, `"message-ttl": 60000`, lifetime, "short", "short"},
		{"long TTL", nil, `"message-ttl": 60000`, lifetime, "long", "long"},
		{"lower expiry in policy", args{"x-expires": 60000}, `"expires": 1000`, unused, "deleted", "deleted"},
		{"lower expiry in argument", args{"x-expires": 1000}, `"expires": 60000`, unused, "deleted", "deleted"},
		{"exchange alone", nil, `"dead-letter-exchange": "a"`, rejected, "a q", "a q"},
		{"default exchange", nil, `"dead-letter-exchange": "", "dead-letter-routing-key": "b"`, rejected, "b b", "b b"},
		{"key alone", nil, `"dead-letter-routing-key": "a"`, rejected, "nowhere", "nowhere"},
		{"empty key", nil, `"dead-letter-exchange": "a", "dead-letter-routing-key": ""`, rejected, "a ", "a "},
		{"exchange in both", args{"x-dead-letter-exchange": "b"}, `"dead-letter-exchange": "a", "dead-letter-routing-key": "p"`, rejected, "b p", "b p"},
		{"key in both", args{"x-dead-letter-exchange": "b", "x-dead-letter-routing-key": "own"}, `"dead-letter-routing-key": "p"`, rejected, "b own", "b own"},
		{"delivery limit alone", nil, `"delivery-limit": 2`, deliveries, "endless", "3"},
		{"delivery limit zero", nil, `"delivery-limit": 0`, deliveries, "endless", "1"},
		{"delivery limit above the default", nil, `"delivery-limit": 22`, deliveries, "endless", "23"},
		{"no delivery limit", nil, `"delivery-limit": -1`, deliveries, "endless", "endless"},
		{"no delivery limit requeues", nil, `"delivery-limit": -1`, requeuedOrder, "front", "back"},
		{"lower delivery limit in policy", args{"x-delivery-limit": 4}, `"delivery-limit": 2`, deliveries, lacked, "3"},
		{"lower delivery limit in argument", args{"x-delivery-limit": 1}, `"delivery-limit": 2`, deliveries, lacked, "2"},
		{"no delivery limit in argument", args{"x-delivery-limit": -1}, `"delivery-limit": 2`, deliveries, lacked, "3"},
		{"no delivery limit in policy", args{"x-delivery-limit": 1}, `"delivery-limit": -1`, deliveries, lacked, "2"},
		{"a delivery limit requeues", args{"x-delivery-limit": -1}, `"delivery-limit": 2`, requeuedOrder, lacked, "front"},
		{"default strategy", nil, full + `"overflow": "reject-publish"`, strategy, "at-most-once", "at-most-once"},
		{"strategy alone", nil, full + `"overflow": "reject-publish", "dead-letter-strategy": "at-least-once"`, strategy, "at-most-once", "at-least-once"},
		{
			"strategy in argument", args{"x-dead-letter-strategy": "at-least-once"},
			full + `"overflow": "reject-publish", "dead-letter-strategy": "at-most-once"`, strategy, lacked, "at-least-once",
		},
		{
			"strategy against argument", args{"x-dead-letter-strategy": "at-most-once"},
			full + `"overflow": "reject-publish", "dead-letter-strategy": "at-least-once"`, strategy, lacked, "at-most-once",
		},
		// A queue passes over a policy with a key that its type lacks, and here falls to one with a length of 4.
		{"quorum key", nil, `"max-length": 2, "delivery-limit": 5`, kept, "2345", "45"},
		{"classic key", nil, `"max-length": 2, "queue-mode": "lazy"`, kept, "45", "2345"},
		{"stream key", nil, `"max-length": 2, "max-age": "1D"`, kept, "2345", "2345"},
		{"exchange key", nil, `"alternate-exchange": "a"`, kept, "12345", "12345"},
	} {
		for kind, want := range map[string]string{"classic": c.classic, "quorum": c.quorum} {
			if want == lacked {
				continue
			}
			for _, when := range []string{"before", "after"} {
				t.Run(c.name+"/"+kind+"/"+when, func(t *testing.T) {
					t.Parallel()
					p := startPeer(t, "classic")
					p.load(targets)
					arguments := args{"x-queue-type": kind}
					for key, value := range c.arguments {
						arguments[key] = value
					}
					declare := func() {
						_, err := p.QueueDeclare("q", true, false, false, false, arguments)
						require.NoError(t, err)
					}
					if when == "after" {
						declare()
					}
					p.load(`{"policies": [` + policyOn("^q$", "p", 1, c.policy) + "," + policyOn("^q$", "low", 0, `"max-length": 4`) + `]}`)
					declare()
					assert.Equal(t, want, c.ask(p))
				})
			}
		}
	}
}

func TestAlternateExchangePrecedence(t *testing.T) {
	p := startPeer(t, "classic")
	p.load(targets)
	require.NoError(t, p.ExchangeDeclare("plain", "direct", true, false, false, false, nil))
	require.NoError(t, p.ExchangeDeclare("own", "direct", true, false, false, false, amqp.Table{"alternate-exchange": "b"}))
	p.load(`{"policies": [` + policyOn("", "p", 0, `"alternate-exchange": "a"`) + `]}`)
	require.NoError(t, p.ExchangeDeclare("plain", "direct", true, false, false, false, nil))
	for exchange, want := range map[string]string{"plain": "a k", "own": "b k", "amq.direct": "a k", "": "nowhere"} {
		p.send(exchange, "k", amqp.Publishing{})
		assert.Equal(t, want, arrival(p), exchange)
	}
}

func TestWholeNumbersMatchAClientsIntegers(t *testing.T) {
	p := startPeer(t, "classic")
	p.load(`{"queues": [{"name": "a", "arguments": {"x-message-ttl": 60000, "x-max-priority": 5}}, {"name": "b"}],
		"bindings": [{"source": "amq.match", "destination": "a", "destination_type": "queue", "routing_key": "", "arguments": {"tier": 1}}]}`)
	_, err := p.QueueDeclare("a", true, false, false, false, amqp.Table{"x-message-ttl": int32(60000), "x-max-priority": int8(5)})
	require.NoError(t, err)
	for tier, want := range map[any]string{int8(1): "a k", int16(1): "a k", int32(1): "a k", int64(1): "a k", "1": "nowhere", 2: "nowhere"} {
		p.send("amq.match", "k", amqp.Publishing{Headers: amqp.Table{"tier": tier}})
		assert.Equal(t, want, arrival(p), "%T", tier)
	}
}

func TestDefaultQueueType(t *testing.T) {
	p := startPeer(t, "quorum")
	p.load(`{"queues": [{"name": "loaded"}, {"name": "loaded.transient", "durable": false}]}`)
	declares := func(name string, durable, autoDelete bool, arguments amqp.Table) bool {
		_, err := p.QueueDeclare(name, durable, autoDelete, false, false, arguments)
		if err != nil {
			p.open()
		}
		return err == nil
	}
	classic, quorum := amqp.Table{"x-queue-type": "classic"}, amqp.Table{"x-queue-type": "quorum"}
	for _, name := range []string{"loaded", "declared"} {
		assert.True(t, declares(name, true, false, nil), name)
		assert.True(t, declares(name, true, false, quorum), name)
		assert.False(t, declares(name, true, false, classic), name)
		assert.True(t, declares(name+".transient", false, false, nil), name)
		assert.True(t, declares(name+".transient", false, false, classic), name)
	}
	assert.True(t, declares("fleeting", true, true, nil))
	assert.True(t, declares("fleeting", true, true, classic))
	assert.True(t, declares("", false, true, nil))
	assert.False(t, declares("", true, false, nil))
}
