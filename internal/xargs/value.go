package xargs

import (
	"fmt"
	"reflect"
	"strconv"
	"strings"
	"time"

	"github.com/warren/warren/internal/field"
)

var typeNames = map[byte]string{
	field.KindVoid: "void", field.KindBool: "bool", field.KindInt8: "byte", field.KindUint8: "unsignedbyte",
	field.KindInt16: "short", field.KindUint16: "unsignedshort", field.KindInt32: "signedint",
	field.KindUint32: "unsignedint", field.KindInt64: "long", 'L': "long", field.KindFloat32: "float",
	field.KindFloat64: "double", field.KindDecimal: "decimal", field.KindTime: "timestamp",
	field.KindString: "longstr", field.KindBytes: "binary", field.KindArray: "array", field.KindTable: "table",
}

// TypeName is RabbitMQ's name for the type of an encoded value.
func TypeName(v field.Value) string { return typeNames[v.Kind] }

// encoded gives the zero Value for what a table cannot hold.
func encoded(v any) field.Value {
	table, _ := field.AppendEntry(nil, "", v)
	value, _ := field.Lookup(table, "")
	return value
}

func typeOf(v any) string {
	if name := TypeName(encoded(v)); name != "" {
		return name
	}
	return fmt.Sprintf("%T", v)
}

// Int returns the value of an integer of any width.
func Int(v any) (int64, bool) { return encoded(v).Int() }

func same(a, b any) bool {
	x, y := encoded(a), encoded(b)
	if i, isInt := x.Int(); isInt {
		j, isInt := y.Int()
		return isInt && i == j
	}
	return reflect.DeepEqual(a, b)
}

// show prints a value as RabbitMQ's error texts do.
func show(v any) string {
	if f, isFloat := encoded(v).Float(); isFloat {
		text := strconv.FormatFloat(f, 'f', -1, 64)
		if !strings.Contains(text, ".") {
			text += ".0"
		}
		return text
	}
	switch v := v.(type) {
	case nil:
		return "undefined"
	case []byte:
		return string(v)
	case time.Time:
		return fmt.Sprint(v.Unix())
	}
	return fmt.Sprint(v)
}
