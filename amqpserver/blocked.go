package amqpserver

import (
	"context"
	"errors"
	"time"

	"github.com/warren/warren/internal/wire"
)

type blockage struct {
	reason string
	lifted chan struct{}
}

// BlockPublishers holds back publishers until UnblockPublishers, as a RabbitMQ resource alarm does: a connection that
// publishes gets connection.blocked with the reason, and is not read from. The broker's memory
// limit has the same effect without this call.
func (s *Server) BlockPublishers(reason string) {
	s.blocked.CompareAndSwap(nil, &blockage{reason, make(chan struct{})})
}

// UnblockPublishers undoes [Server.BlockPublishers].
func (s *Server) UnblockPublishers() {
	if b := s.blocked.Swap(nil); b != nil {
		close(b.lifted)
	}
}

func (s *Server) blocking() bool { return s.blocked.Load() != nil || s.Broker.MemoryLimitReached() }

func (s *Server) awaitRoom(ctx context.Context) error {
	for b := s.blocked.Load(); b != nil; b = s.blocked.Load() {
		select {
		case <-b.lifted:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	return s.Broker.WaitForMemory(ctx)
}

// awaitUnblocked stops reading until the server is not blocked and the broker has room.
func (c *conn) awaitUnblocked() error {
	if c.endBatch(); !c.server.blocking() {
		return nil
	}
	reason := "low on memory"
	if b := c.server.blocked.Load(); b != nil {
		reason = b.reason
	}
	tell := c.capable("connection.blocked")
	if c.blocked.Store(true); tell {
		c.send(wire.ConnectionBlocked.Begin(nil, 0).Short(reason).End())
	}
	defer c.blocked.Store(false)
	for {
		ctx, cancel := context.WithTimeout(c.ctx, idleTick)
		err := c.server.awaitRoom(ctx)
		if cancel(); err == nil {
			break
		} else if !errors.Is(err, context.DeadlineExceeded) {
			return err
		}
		// Only a write can show that the client has gone, and what it holds may be the memory that is missing.
		c.send(wire.Begin(nil, wire.FrameHeartbeat, 0).End())
	}
	if tell {
		c.send(wire.ConnectionUnblocked.Begin(nil, 0).End())
	}
	for _, ch := range c.channels {
		ch.content.stalledAt = time.Time{} // the wait was not the client's doing
	}
	return nil
}
