package definitions_test

import (
	"bytes"
	"context"
	"crypto/rand"
	"flag"
	"io"
	"net/http"
	"net/url"
	"testing"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/require"

	"github.com/warren/warren/definitions"
	"github.com/warren/warren/warrentest"
)

var (
	rabbitAMQP = flag.String("rabbitmq", "", "`HOST:PORT` of a RabbitMQ to put the same questions to, as guest and in vhosts of their own")
	rabbitHTTP = flag.String("management", "", "`HOST:PORT` of its management API")
)

// A peer is an empty vhost of warren or of RabbitMQ.
type peer struct {
	*amqp.Channel
	t    *testing.T
	conn *amqp.Connection
	// load takes the definitions of one vhost.
	load func(text string)
	pass func(time.Duration)
	// settle waits for what the broker does in the background.
	settle func()
}

func startPeer(t *testing.T, defaultQueueType string) *peer {
	p := &peer{t: t}
	var address string
	if *rabbitAMQP == "" {
		s := warrentest.Start(t)
		p.load = func(text string) {
			_, err := parse(t, text).Load(t.Context(), s.Broker(), definitions.Config{})
			require.NoError(t, err)
		}
		p.load(`{"metadata": {"default_queue_type": "` + defaultQueueType + `"}}`)
		address, p.pass, p.settle = s.URL(), s.Advance, func() { s.Advance(5 * time.Millisecond) }
	} else {
		vhost := "warren-" + rand.Text()
		manage(t, http.MethodPut, "vhosts/"+vhost, []byte(`{"default_queue_type": "`+defaultQueueType+`"}`))
		t.Cleanup(func() { manage(t, http.MethodDelete, "vhosts/"+vhost, nil) })
		address, p.pass, p.settle = "amqp://guest:guest@"+*rabbitAMQP+"/"+vhost, time.Sleep, func() { time.Sleep(60 * time.Millisecond) }
		p.load = func(text string) {
			manage(t, http.MethodPost, "definitions/"+vhost, []byte(text))
			time.Sleep(300 * time.Millisecond)
		}
	}
	var err error
	p.conn, err = amqp.Dial(address)
	require.NoError(t, err)
	t.Cleanup(func() { _ = p.conn.Close() })
	p.open()
	return p
}

func (p *peer) open() {
	var err error
	p.Channel, err = p.conn.Channel()
	require.NoError(p.t, err)
	require.NoError(p.t, p.Confirm(false))
}

// send reports whether the message was confirmed.
func (p *peer) send(exchange, key string, m amqp.Publishing) bool {
	confirm, err := p.PublishWithDeferredConfirm(exchange, key, false, false, m)
	require.NoError(p.t, err)
	defer p.settle()
	return confirm.Wait()
}

func (p *peer) get(queue string) (amqp.Delivery, bool) {
	p.settle()
	d, ok, err := p.Get(queue, false)
	require.NoError(p.t, err)
	return d, ok
}

func manage(t *testing.T, method, path string, body []byte) []byte {
	t.Helper()
	address := url.URL{Scheme: "http", User: url.UserPassword("guest", "guest"), Host: *rabbitHTTP, Path: "/api/" + path}
	request, err := http.NewRequestWithContext(context.WithoutCancel(t.Context()), method, address.String(), bytes.NewReader(body))
	require.NoError(t, err)
	request.Header.Set("Content-Type", "application/json")
	response, err := http.DefaultClient.Do(request)
	require.NoError(t, err)
	defer response.Body.Close()
	answer, err := io.ReadAll(response.Body)
	require.NoError(t, err)
	require.Less(t, response.StatusCode, 300, "%s %s: %s", method, path, answer)
	return answer
}
