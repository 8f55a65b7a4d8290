package admin

import (
	"bytes"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"math"
	"time"
	"unicode/utf8"

	"github.com/warren/warren"
	"github.com/warren/warren/internal/xargs"
)

// A table is headers or arguments on their way to or from JSON.
type table map[string]any

func (t table) MarshalJSON() ([]byte, error) { return json.Marshal(plain(map[string]any(t))) }

// plain turns a header value into one that JSON can hold, as RabbitMQ does.
func plain(v any) any {
	switch v := v.(type) {
	case map[string]any:
		all := make(object, len(v))
		for name, item := range v {
			all[name] = plain(item)
		}
		return all
	case []any:
		all := make([]any, len(v))
		for i, item := range v {
			all[i] = plain(item)
		}
		return all
	case []byte:
		return plain(string(v))
	case string:
		if !utf8.ValidString(v) {
			return "Not UTF-8, base64 is: " + base64.StdEncoding.EncodeToString([]byte(v))
		}
	case time.Time:
		return v.Unix()
	case warren.Decimal:
		return json.Number(fmt.Sprintf("%de-%d", v.Value, v.Scale))
	case float32:
		if text, ok := plain(float64(v)).(string); ok {
			return text
		}
	case float64:
		if math.IsNaN(v) || math.IsInf(v, 0) {
			return fmt.Sprint(v)
		}
	}
	return v
}

// UnmarshalJSON also takes [], which is how Erlang and PHP write an empty table.
func (t *table) UnmarshalJSON(data []byte) error {
	if string(data) == "[]" {
		return nil
	}
	d := json.NewDecoder(bytes.NewReader(data))
	d.UseNumber()
	if err := d.Decode((*map[string]any)(t)); err != nil {
		return err
	}
	_, err := xargs.Normal(map[string]any(*t))
	return err
}

// unquote gives the next two types RabbitMQ's leniency: scripts often quote their flags and numbers.
func unquote(data []byte, into any) error { return json.Unmarshal(bytes.Trim(data, `"`), into) }

type (
	lenientBool bool
	lenientInt  int64
)

func (b *lenientBool) UnmarshalJSON(data []byte) error { return unquote(data, (*bool)(b)) }
func (n *lenientInt) UnmarshalJSON(data []byte) error  { return unquote(data, (*int64)(n)) }

// optional is an object that may be written as [] when it is empty.
type optional[T any] struct{ value T }

func (o *optional[T]) UnmarshalJSON(data []byte) error {
	if string(data) == "[]" {
		return nil
	}
	return json.Unmarshal(data, &o.value)
}
