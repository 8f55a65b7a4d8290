package admin

import (
	"context"
	"encoding/json"
	"net/http"
	"net/http/httptest"
	"strconv"
	"strings"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/require"

	"github.com/warren/warren"
	"github.com/warren/warren/access"
	"github.com/warren/warren/amqpserver"
)

// A fixture is a handler over a broker, and a client of it.
type fixture struct {
	t       testing.TB
	ctx     context.Context
	b       *warren.Broker
	v       *warren.Vhost
	users   *access.Users
	h       *handler
	user    string // whose password is their name
	headers http.Header
}

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func over(t testing.TB, b *warren.Broker) *fixture {
	t.Cleanup(func() { _ = b.Close() })
	f := &fixture{t: t, ctx: t.Context(), b: b, v: b.DefaultVhost(), users: access.Guest(), user: "guest"}
	f.h = must(New(b, Config{Users: f.users, AMQP: &amqpserver.Server{Broker: b, Users: f.users}})).(*handler)
	return f
}

func start(t *testing.T) *fixture { return over(t, must(warren.New(warren.Config{}))) }

// inFakeTime also fails if the handler leaves a goroutine behind.
func inFakeTime(t *testing.T, test func(*testing.T, *fixture)) {
	synctest.Test(t, func(t *testing.T) { test(t, start(t)) })
}

// as returns a client for a new user, who has the given patterns in the default vhost.
func (f *fixture) as(name, tag, configure, write, read string) *fixture {
	require.NoError(f.t, f.users.Set(access.User{Name: name, Password: access.HashPassword(name), Tags: []string{tag}}))
	require.NoError(f.t, f.users.SetPermission(access.Permission{User: name, Vhost: "/", Configure: configure, Write: write, Read: read}))
	other := *f
	other.user = name
	return &other
}

func (f *fixture) with(header, value string) *fixture {
	other := *f
	other.headers = http.Header{header: {value}}
	return &other
}

// request takes a line such as `PUT /api/queues/%2F/jobs {"durable":true}`.
func (f *fixture) request(line string) *http.Request {
	parts := append(strings.SplitN(line, " ", 3), "")
	r := httptest.NewRequest(parts[0], "http://localhost"+parts[1], strings.NewReader(parts[2]))
	r.RemoteAddr, r.RequestURI = "127.0.0.1:4000", parts[1]
	for name, values := range f.headers {
		r.Header[name] = values
	}
	if f.user != "" {
		r.SetBasicAuth(f.user, f.user)
	}
	return r
}

func serve(h http.Handler, r *http.Request) *httptest.ResponseRecorder {
	w := httptest.NewRecorder()
	h.ServeHTTP(w, r)
	return w
}

func (f *fixture) do(line string) *httptest.ResponseRecorder { return serve(f.h, f.request(line)) }

// expect returns the body.
func (f *fixture) expect(status int, line string) string {
	f.t.Helper()
	w := f.do(line)
	require.Equal(f.t, status, w.Code, "%s gave %s", line, w.Body)
	return w.Body.String()
}

// get returns what a path such as items.0.name leads to in the answer. A * stands for each item of a list.
func (f *fixture) get(url, path string) any {
	f.t.Helper()
	return pick(f.t, f.expect(http.StatusOK, "GET "+url), path)
}

func pick(t testing.TB, body, path string) any {
	t.Helper()
	var v any
	require.NoError(t, json.Unmarshal([]byte(body), &v))
	return follow(v, strings.FieldsFunc(path, func(r rune) bool { return r == '.' }))
}

func follow(v any, path []string) any {
	if len(path) == 0 {
		return v
	}
	items, isList := v.([]any)
	switch i, _ := strconv.Atoi(path[0]); {
	case !isList:
		fields, _ := v.(object)
		return follow(fields[path[0]], path[1:])
	case path[0] == "*":
		return each(items, func(item any) any { return follow(item, path[1:]) })
	case i < len(items):
		return follow(items[i], path[1:])
	}
	return nil
}

func (f *fixture) queue(name string, cfg warren.QueueConfig, messages int) *warren.Queue {
	q := must(f.v.DeclareQueue(f.ctx, name, cfg))
	f.fill(q, messages)
	return q
}

func (f *fixture) fill(to warren.Destination, messages int) {
	for i := range messages {
		require.NoError(f.t, to.Publish(f.ctx, warren.Message{Body: []byte(strconv.Itoa(i))}))
	}
}
