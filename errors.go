package warren

import (
	"errors"
	"fmt"
	"slices"

	"github.com/warren/warren/internal/machine"
)

// Errors are wrapped with the name of the queue, exchange or field at fault. Test for them with [errors.Is].
var (
	// ErrClosed means that the broker, or the consumer, has been closed.
	ErrClosed = errors.New("closed")
	// ErrNotFound means that a vhost, exchange or queue does not exist, or has been deleted.
	// A handle stays deleted even if its name is declared again.
	ErrNotFound = errors.New("not found")
	// ErrInvalid means that a name, setting or message is not allowed. Nothing was changed.
	ErrInvalid = errors.New("invalid")
	// ErrTooLarge means that a message or transaction is past a size limit. Nothing was changed.
	ErrTooLarge = errors.New("too large")
	// ErrMismatch means that the name is declared already, with other settings.
	ErrMismatch = errors.New("exists with other settings")
	// ErrInUse is the failure of [IfUnused].
	ErrInUse = machine.ErrInUse
	// ErrNotEmpty is the failure of [IfEmpty].
	ErrNotEmpty = machine.ErrNotEmpty
	// ErrExclusive means that an exclusive consumer would have to share its queue.
	ErrExclusive = machine.ErrExclusive

	// ErrUnroutable means that a message matched no queue.
	ErrUnroutable = errors.New("no queue matches")
	// ErrQueueFull means that a queue is at its MaxLength or MaxBytes.
	ErrQueueFull = errors.New("queue is full")
	// ErrMemoryLimit means that the broker stayed at [Config.MemoryLimit] for 30 seconds with nothing freed.
	ErrMemoryLimit = errors.New("memory limit reached")
	// ErrStorage means that the broker cannot read or write its folder. It wraps the cause.
	ErrStorage = errors.New("storage failed")
	// ErrUnavailable means that the one node which has a queue is down, or that this node has dropped out of its cluster.
	ErrUnavailable = errors.New("unavailable")
	// ErrUncertain accompanies another error when the operation may have taken effect all the same.
	ErrUncertain = errors.New("may have taken effect")

	// ErrEmpty means that a queue had no message to get.
	ErrEmpty = errors.New("no message is ready")
	// ErrSettled means that a delivery has already been acknowledged, requeued or rejected.
	ErrSettled = errors.New("delivery is already settled")
	// ErrCanceled means that [Consumer.Cancel] was called.
	ErrCanceled = errors.New("consumer is canceled")
	// ErrAckTimeout means that a consumer was closed for exceeding [ConsumerConfig.AckTimeout].
	ErrAckTimeout = errors.New("acknowledgement timed out")
)

var errBrokerClosed = fmt.Errorf("warren: broker is %w", ErrClosed)

// fault names the thing at fault in err.
func fault(kind, name string, err error) error {
	return fmt.Errorf("warren: %s %.255q: %w", kind, name, err)
}

func invalid(format string, args ...any) error {
	return fmt.Errorf("%w: %w", ErrInvalid, fmt.Errorf(format, args...))
}

func uncertain(err error) error {
	if err == nil || errors.Is(err, ErrUncertain) {
		return err
	}
	return fmt.Errorf("%w (%w)", err, ErrUncertain)
}

// A BatchError says which messages of a batch failed. The others were published.
type BatchError struct {
	// Failed is in order of Index.
	Failed []BatchFailure
}

// A BatchFailure is the error of one message in a batch.
type BatchFailure struct {
	Index int
	Err   error
}

func (e *BatchError) Error() string {
	first := e.Failed[0]
	return fmt.Sprintf("%d of the batch's messages failed, first the one at index %d: %v", len(e.Failed), first.Index, first.Err)
}

// Unwrap lets [errors.Is] find the error of any message.
func (e *BatchError) Unwrap() []error {
	errs := make([]error, len(e.Failed))
	for i, f := range e.Failed {
		errs[i] = f.Err
	}
	return errs
}

// batchError returns nil if nothing failed.
func batchError(failed []BatchFailure) error {
	if len(failed) == 0 {
		return nil
	}
	slices.SortFunc(failed, func(a, b BatchFailure) int { return a.Index - b.Index })
	return &BatchError{Failed: failed}
}
