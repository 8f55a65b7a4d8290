package definitions

import (
	"bytes"
	"encoding/json"
	"fmt"
	"maps"
	"math"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/warren/warren"
	"github.com/warren/warren/access"
	"github.com/warren/warren/internal/xargs"
)

// formatVersion is the version of RabbitMQ whose format is written.
const formatVersion = "4.2.5"

type fields = map[string]any

// An export is one call to Export.
type export struct {
	sections map[string][]fields
	notes    []Note
	oneVhost bool
}

// Export returns a broker's definitions as RabbitMQ's JSON, and notes on the settings that
// RabbitMQ lacks. The same state always gives the same bytes. Temporary queues are left out.
//
// With Config.Users, the result holds password hashes. With Config.Vhost, it has the form
// for one vhost, which names none and can be loaded into any.
func Export(b *warren.Broker, opts Config) ([]byte, []Note, error) {
	e := export{sections: map[string][]fields{}, oneVhost: opts.Vhost != ""}
	top := fields{"rabbit_version": formatVersion, "rabbitmq_version": formatVersion, "product_name": "warren"}
	names := []string{"parameters", "policies", "queues", "exchanges", "bindings"}
	if e.oneVhost {
		v, err := b.Vhost(opts.Vhost)
		if err != nil {
			return nil, nil, fmt.Errorf("definitions: %w", err)
		}
		top["rabbitmq_definition_format"], top["original_vhost_name"], top["metadata"] = "single_virtual_host", v.Name(), metadataOf(v)
		e.addTopology(v)
	} else {
		top["rabbitmq_definition_format"] = "cluster"
		names = append(names, "users", "vhosts", "permissions", "topic_permissions", "global_parameters")
		vhosts := b.Vhosts()
		for _, v := range vhosts {
			metadata := metadataOf(v)
			e.add("vhosts", fields{"name": v.Name(), "description": metadata["description"], "tags": metadata["tags"], "metadata": metadata})
			e.addTopology(v)
		}
		if opts.Users != nil {
			e.addUsers(opts.Users, vhosts)
		}
	}
	for _, name := range names {
		top[name] = notNil(e.sections[name])
	}
	var out bytes.Buffer
	encoder := json.NewEncoder(&out)
	encoder.SetEscapeHTML(false)
	encoder.SetIndent("", "  ")
	if err := encoder.Encode(top); err != nil {
		return nil, nil, fmt.Errorf("definitions: %w", err)
	}
	return out.Bytes(), e.notes, nil
}

func notNil[T any](list []T) []T { return append([]T{}, list...) }

func (e *export) add(section string, entry fields) {
	e.sections[section] = append(e.sections[section], entry)
}

func (e *export) addIn(v *warren.Vhost, section string, entry fields) {
	if !e.oneVhost {
		entry["vhost"] = v.Name()
	}
	e.add(section, entry)
}

func (e *export) notef(v *warren.Vhost, kind, name, field, format string, args ...any) {
	e.notes = append(e.notes, origin{entry: fmt.Sprintf("%s %q in vhost %q", kind, name, v.Name())}.notef(field, format, args...))
}

func metadataOf(v *warren.Vhost) fields {
	cfg := v.Config()
	metadata := fields{"description": cfg.Description, "tags": notNil(cfg.Tags)}
	if cfg.DefaultQueueType != "" {
		metadata["default_queue_type"] = cfg.DefaultQueueType
	}
	return metadata
}

func (e *export) addUsers(users *access.Users, vhosts []*warren.Vhost) {
	exists := map[string]bool{}
	for _, v := range vhosts {
		exists[v.Name()] = true
	}
	given := map[[2]string]bool{}
	permit := func(p access.Permission) {
		if key := [2]string{p.User, p.Vhost}; exists[p.Vhost] && !given[key] {
			given[key] = true
			e.add("permissions", fields{"user": p.User, "vhost": p.Vhost, "configure": p.Configure, "write": p.Write, "read": p.Read})
		}
	}
	for _, p := range users.Permissions() {
		permit(p)
	}
	for _, u := range users.List() {
		algorithm, hash := u.Password.Encode()
		e.add("users", fields{"name": u.Name, "password_hash": hash, "hashing_algorithm": algorithm, "tags": notNil(u.Tags), "limits": fields{}})
		for i := 0; u.AllVhosts && i < len(vhosts); i++ {
			permit(access.Permission{User: u.Name, Vhost: vhosts[i].Name(), Configure: ".*", Write: ".*", Read: ".*"})
		}
	}
	order := func(p fields) string { return fmt.Sprint(p["user"], "\x00", p["vhost"]) }
	slices.SortFunc(e.sections["permissions"], func(a, b fields) int { return strings.Compare(order(a), order(b)) })
	for _, p := range users.TopicPermissions() {
		if exists[p.Vhost] {
			e.add("topic_permissions", fields{"user": p.User, "vhost": p.Vhost, "exchange": p.Exchange, "write": p.Write, "read": p.Read})
		}
	}
}

func (e *export) addTopology(v *warren.Vhost) {
	for _, p := range v.Policies() {
		e.addPolicy(v, &p)
	}
	written := map[warren.Destination]bool{}
	addQueue := func(d warren.Destination, q xargs.Queue) {
		written[d] = true
		e.addIn(v, "queues", fields{"name": q.Name, "durable": q.Durable, "auto_delete": q.AutoDelete, "arguments": exportTable(q.Arguments)})
	}
	for _, q := range v.Queues() {
		if cfg := q.Config(); !cfg.Temporary && e.nameable(v, "queue", q.Name()) {
			addQueue(q, describe(q, cfg))
			e.noteQueue(v, q.Name(), &cfg)
		}
	}
	for _, s := range v.Streams() {
		if cfg := s.Config(); e.nameable(v, "stream", s.Name()) {
			addQueue(s, xargs.DescribeStream(v.Name(), s.Name(), cfg))
			e.noteStream(v, s, &cfg)
		}
	}
	exchanges := v.Exchanges()
	for _, x := range exchanges {
		if written[x] = builtIn(x.Name()); written[x] || !e.nameable(v, "exchange", x.Name()) {
			continue
		}
		written[x] = true
		d := xargs.DescribeExchange(v.Name(), x.Name(), x.Config())
		if fromPlugin(d.Type) {
			e.notef(v, "exchange", d.Name, "Kind", "RabbitMQ needs a plugin for the type %s", d.Type)
		}
		e.addIn(v, "exchanges", fields{
			"name": d.Name, "type": d.Type, "durable": d.Durable, "auto_delete": d.AutoDelete, "internal": d.Internal, "arguments": exportTable(d.Arguments),
		})
	}
	for _, x := range exchanges {
		for _, b := range x.Bindings() {
			kind := "queue"
			if endOf(b.Destination).isExchange {
				kind = "exchange"
			}
			if written[x] && written[b.Destination] {
				e.addIn(v, "bindings", fields{
					"source": x.Name(), "destination": b.Destination.Name(), "destination_type": kind,
					"routing_key": b.Key, "arguments": exportTable(xargs.BindingArguments(b.Binding)),
				})
			}
		}
	}
}

// describe gives a declaration that RabbitMQ takes.
func describe(q *warren.Queue, cfg warren.QueueConfig) xargs.Queue {
	cfg.AutoDelete = cfg.AutoDelete && cfg.Type != warren.Quorum
	return xargs.DescribeQueue(q.Vhost().Name(), q.Name(), cfg)
}

// nameable reports whether RabbitMQ would import something of this name.
func (e *export) nameable(v *warren.Vhost, kind, name string) bool {
	ok := !strings.HasPrefix(name, reserved) && strings.ToValidUTF8(name, "") == name
	if !ok {
		e.notef(v, kind, name, "", "is left out, since its name is reserved or not UTF-8")
	}
	return ok
}

func (e *export) addPolicy(v *warren.Vhost, p *warren.Policy) {
	definition := xargs.DescribePolicy(p)
	applyTo, exact := applyToOf(p, definition)
	switch {
	case len(definition) == 0:
		e.notef(v, "policy", p.Name, "", "is left out, since it has no setting that RabbitMQ knows")
		return
	case applyTo == "":
		e.notef(v, "policy", p.Name, "", "is left out, since RabbitMQ cannot give its settings to what it applies to")
		return
	case !exact:
		e.notef(v, "policy", p.Name, "ApplyTo", "RabbitMQ will apply it to fewer types, which have all its settings")
	}
	e.addIn(v, "policies", fields{
		"name": p.Name, "pattern": p.Pattern, "apply-to": applyTo, "priority": p.Priority, "definition": exportTable(definition),
	})
}

// lacking notes the settings, out of those named, that are set.
func (e *export) lacking(v *warren.Vhost, kind, name string, settings map[string]bool) {
	for _, setting := range slices.Sorted(maps.Keys(settings)) {
		if settings[setting] {
			e.notef(v, kind, name, setting, "RabbitMQ has no such setting")
		}
	}
}

// noteQueue reports what a queue declared in Go loses, apart from the difference in defaults.
func (e *export) noteQueue(v *warren.Vhost, name string, cfg *warren.QueueConfig) {
	isQuorum := cfg.Type == warren.Quorum
	e.lacking(v, "queue", name, map[string]bool{
		"Backoff":     cfg.Backoff != warren.Backoff{},
		"MaxAttempts": !isQuorum && cfg.MaxAttempts != 0 && cfg.MaxAttempts != warren.Unlimited,
		"AutoDelete":  isQuorum && cfg.AutoDelete, "Deduplication": cfg.Deduplication.Window != 0,
		"MaxPriority": isQuorum && cfg.MaxPriority != 0,
		"Overflow":    cfg.Overflow == warren.Block || isQuorum && cfg.Overflow == warren.RefuseAndDeadLetter,
	})
}

func (e *export) noteStream(v *warren.Vhost, s *warren.Stream, cfg *warren.StreamConfig) {
	e.lacking(v, "stream", s.Name(), map[string]bool{
		"Backoff": cfg.Backoff != warren.Backoff{}, "DeadLetter": cfg.DeadLetter != warren.DeadLetter{},
		"MaxAttempts": cfg.MaxAttempts != 0 && cfg.MaxAttempts != warren.Unlimited, "Partitions": cfg.Partitions > 1, "Transient": cfg.Transient,
		"Deduplication": cfg.Deduplication.Window != 0,
	})
}

func exportTable(table map[string]any) fields {
	out := make(fields, len(table))
	for key, v := range table {
		out[key] = exportValue(v)
	}
	return out
}

// exportValue gives the nearest thing in JSON to a value of a table.
func exportValue(v any) any {
	switch v := v.(type) {
	case []byte:
		return string(v)
	case time.Time:
		return v.Unix()
	case warren.Decimal:
		return exportValue(float64(v.Value) / math.Pow10(int(v.Scale)))
	case float32:
		return exportValue(float64(v))
	case float64:
		if math.IsInf(v, 0) || math.IsNaN(v) {
			return strconv.FormatFloat(v, 'g', -1, 64)
		}
	case []any:
		items := make([]any, len(v))
		for i, item := range v {
			items[i] = exportValue(item)
		}
		return items
	case map[string]any:
		return exportTable(v)
	}
	return v
}
