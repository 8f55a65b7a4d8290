package warren

import (
	"slices"

	"github.com/warren/warren/internal/envelope"
	"github.com/warren/warren/internal/field"
)

// An address is all that routing looks at.
type address struct {
	key     string
	cc, bcc []string
	headers []byte
	props   *field.Properties // nil if the message has none
	deaths  []envelope.Death  // shown to a headers exchange as RabbitMQ's headers
}

// A router holds the buffers that let routing allocate nothing.
type router struct {
	matched []*node
	visited []*Exchange
	seen    map[*Exchange]struct{} // replaces searching visited, once that is long
	last    memo
}

// A memo is a route that depended only on its key. It holds until the topology changes.
type memo struct {
	from    *node
	key     string
	version uint64
	hosts   []*host
}

// route appends the hosts that a message reaches from n, each once and in the order of locking.
func (r *router) route(dst []*host, n *node, a *address) []*host {
	oneKey, m := len(a.cc)+len(a.bcc) == 0, &r.last
	switch {
	case oneKey && n.host != nil:
		return append(dst, n.host)
	case !oneKey || m.from != n || m.key != a.key || m.version != n.vhost.broker.mu.version.Load():
		return r.search(dst, n, a, oneKey)
	case len(m.hosts) == 1:
		return append(dst, m.hosts[0])
	}
	return append(dst, m.hosts...)
}

func (r *router) search(dst []*host, n *node, a *address, byKey bool) []*host {
	v, first := n.vhost, len(dst)
	v.broker.mu.RLock()
	version := v.broker.mu.version.Load()
	start := n.exchange
	if start == nil {
		dst, start = append(dst, n.host), v.exchanges[""]
		a = &address{key: n.name, cc: a.cc, bcc: a.bcc}
	}
	r.visited = append(r.visited[:0], start)
	for i := 0; i < len(r.visited) && start != nil; i++ {
		x := r.visited[i]
		r.match(x, a)
		byKey = byKey && x.cfg.Kind != Headers && x.cfg.HashHeader == "" && x.cfg.HashProperty == 0
		for _, m := range r.matched {
			if m.host != nil {
				dst = append(dst, m.host)
			} else {
				r.visit(m.exchange)
			}
		}
		if len(r.matched) == 0 && x.alternate() != "" {
			r.visit(v.exchangeNamed(x.alternate()))
		}
	}
	v.broker.mu.RUnlock()
	r.seen = nil
	if len(dst)-first > 1 {
		slices.SortFunc(dst[first:], compareHosts)
		dst = dst[:first+len(slices.Compact(dst[first:]))]
	}
	if byKey {
		r.last = memo{n, a.key, version, append(r.last.hosts[:0], dst[first:]...)}
	}
	return dst
}

func (r *router) match(x *Exchange, a *address) {
	headers := a.headers
	if len(a.deaths) > 0 && x.cfg.Kind == Headers {
		headers = appendDeathHeaders(nil, headers, a.deaths)
	}
	key := a.key
	if x.cfg.Kind == ConsistentHash {
		key = x.cfg.hashKey(a)
	}
	r.matched = x.match(r.matched[:0], key, headers)
	if len(a.cc)+len(a.bcc) > 0 && (x.cfg.Kind == Direct || x.cfg.Kind == Topic) {
		for _, keys := range [...][]string{a.cc, a.bcc} {
			for _, key := range keys {
				r.matched = x.match(r.matched, key, headers)
			}
		}
	}
}

func (x *Exchange) match(dst []*node, key string, headers []byte) []*node {
	if x.table != nil {
		return x.table.Match(dst, key, headers)
	}
	if x.name == "" {
		if h := x.vhost.hosts[key]; h != nil {
			return append(dst, &h.node)
		}
	}
	return dst
}

func (r *router) visit(x *Exchange) {
	const short = 32
	if x == nil || slices.Contains(r.visited[:min(len(r.visited), short)], x) {
		return
	}
	if len(r.visited) >= short {
		if _, ok := r.seen[x]; ok {
			return
		}
		if r.seen == nil {
			r.seen = map[*Exchange]struct{}{}
		}
		r.seen[x] = struct{}{}
	}
	r.visited = append(r.visited, x)
}

// Route returns the queues that m would reach, without publishing it.
func (x *Exchange) Route(m Message) ([]Destination, error) {
	if err := x.usable(); err != nil {
		return nil, err
	}
	if err := m.check(); err != nil {
		return nil, x.fault(err)
	}
	var p field.Properties
	if _, err := m.properties(nil, &p, new(envelope.Notes)); err != nil {
		return nil, x.fault(err)
	}
	var found []Destination
	for _, h := range new(router).route(nil, &x.node, &address{key: m.RoutingKey, cc: m.CC, bcc: m.BCC, headers: p.Headers, props: &p}) {
		found = append(found, h.handle)
	}
	return sortByName(found), nil
}
