package wire

import (
	"fmt"
	"strings"
)

// Code is a reply code.
type Code uint16

// The reply codes that a server sends.
const (
	NoRoute            Code = 312
	ConnectionForced   Code = 320
	AccessRefused      Code = 403
	NotFound           Code = 404
	ResourceLocked     Code = 405
	PreconditionFailed Code = 406
	FrameError         Code = 501
	SyntaxError        Code = 502
	CommandInvalid     Code = 503
	ChannelError       Code = 504
	UnexpectedFrame    Code = 505
	ResourceError      Code = 506
	NotAllowed         Code = 530
	NotImplemented     Code = 540
	InternalError      Code = 541
)

var codeNames = map[Code]string{
	NoRoute: "NO_ROUTE", ConnectionForced: "CONNECTION_FORCED", AccessRefused: "ACCESS_REFUSED",
	NotFound: "NOT_FOUND", ResourceLocked: "RESOURCE_LOCKED", PreconditionFailed: "PRECONDITION_FAILED",
	FrameError: "FRAME_ERROR", SyntaxError: "SYNTAX_ERROR", CommandInvalid: "COMMAND_INVALID",
	ChannelError: "CHANNEL_ERROR", UnexpectedFrame: "UNEXPECTED_FRAME", ResourceError: "RESOURCE_ERROR",
	NotAllowed: "NOT_ALLOWED", NotImplemented: "NOT_IMPLEMENTED", InternalError: "INTERNAL_ERROR",
}

func (c Code) String() string { return codeNames[c] }

// Soft reports whether the code closes only a channel, not the connection.
func (c Code) Soft() bool { return c >= AccessRefused && c <= PreconditionFailed }

// Errorf returns an [*Error] with this code.
func (c Code) Errorf(format string, args ...any) error {
	return &Error{Code: c, Text: fmt.Sprintf(format, args...)}
}

// Error is an AMQP exception.
type Error struct {
	Code Code
	Text string
}

func (e *Error) Error() string { return e.Text }

// Reply returns the reply text in RabbitMQ's form, cut to fit a short string.
func (e *Error) Reply() string {
	// Some clients fail on a text that is not UTF-8.
	text := strings.ToValidUTF8(e.Code.String()+" - "+e.Text, "?")
	if len(text) > MaxShort {
		text = strings.ToValidUTF8(text[:MaxShort-3], "") + "..."
	}
	return text
}
