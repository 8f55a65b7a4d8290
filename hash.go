package warren

import (
	"strconv"

	"github.com/warren/warren/internal/field"
)

// A HashProperty is a part of a message that a [ConsistentHash] exchange can go by.
type HashProperty uint8

// The zero value is the routing key.
const (
	HashID HashProperty = 1 + iota
	HashCorrelationID
	HashTimestamp // to the second
)

// String returns RabbitMQ's name for the property.
func (p HashProperty) String() string {
	return enumName(p, "routing_key", "message_id", "correlation_id", "timestamp")
}

func (c *ExchangeConfig) checkHash() error {
	switch {
	case c.HashHeader != "" && c.HashProperty != 0:
		return invalid("HashHeader and HashProperty are both set")
	case c.Kind != ConsistentHash && (c.HashHeader != "" || c.HashProperty != 0):
		return invalid("a %v exchange has no HashHeader or HashProperty", c.Kind)
	}
	return checkEnum("HashProperty", c.HashProperty, HashTimestamp)
}

func (c *ExchangeConfig) hashKey(a *address) string {
	switch {
	case c.HashHeader != "":
		v, _ := field.Lookup(a.headers, c.HashHeader)
		if n, isInt := v.Int(); isInt {
			return strconv.FormatInt(n, 10) // clients differ in the width that they choose
		}
		return string(v.Data)
	case c.HashProperty == 0:
		return a.key
	case a.props == nil:
		return ""
	case c.HashProperty == HashID:
		return string(a.props.MessageID)
	case c.HashProperty == HashCorrelationID:
		return string(a.props.CorrelationID)
	}
	return strconv.FormatUint(a.props.Timestamp, 10)
}
