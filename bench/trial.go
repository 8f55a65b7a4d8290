package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"runtime"
	"slices"
	"sync"
	"time"

	"github.com/warren/warren"
)

// patience is how long a trial may take beyond its set length, at scale 1.
const patience = 15 * time.Minute

// trial is one round of one side of a row. Its first failure ends it.
type trial struct {
	settings
	ctx      context.Context
	fail     context.CancelCauseFunc
	running  sync.WaitGroup
	cleanups []func()
	brokers  []*warren.Broker
}

type failure struct{ cause error }

// check ends the trial if err is not nil. It may be called from a measure and
// from the goroutines that the trial starts; other callbacks use fail.
func check(err error) {
	if err != nil {
		panic(failure{err})
	}
}

func must[T any](v T, err error) T {
	check(err)
	return v
}

func expect[T comparable](what string, got, want T) {
	if got != want {
		check(fmt.Errorf("%s: got %v, want %v", what, got, want))
	}
}

func attempt(m measure, set settings) (figure float64, err error) {
	runtime.GC() // the last trial's garbage is not this one's cost
	ctx, cancel := context.WithTimeout(context.Background(), set.length+time.Duration(float64(patience)*max(set.scale, 1)))
	defer cancel()
	t := &trial{settings: set}
	t.ctx, t.fail = context.WithCancelCause(ctx)
	t.guard(func() { figure = m(t) })
	err = context.Cause(t.ctx)
	t.fail(nil)
	t.running.Wait()
	for _, f := range slices.Backward(t.cleanups) {
		f()
	}
	return figure, err
}

func (t *trial) guard(f func()) {
	defer func() {
		switch p := recover().(type) {
		case nil:
		case failure:
			t.fail(p.cause)
		default:
			panic(p)
		}
	}()
	f()
}

// background runs f, which must return once the trial's context ends.
func (t *trial) background(f func()) { t.running.Go(func() { t.guard(f) }) }

// parallel runs f(0) to f(n-1) at once and waits for them.
func (t *trial) parallel(n int, f func(i int)) {
	var wg sync.WaitGroup
	for i := range n {
		wg.Go(func() { t.guard(func() { f(i) }) })
	}
	wg.Wait()
	check(context.Cause(t.ctx))
}

func (t *trial) cleanup(f func()) { t.cleanups = append(t.cleanups, f) }

func (t *trial) tempDir() string {
	dir := must(os.MkdirTemp(t.dir, "warren-bench-"))
	t.cleanup(func() { _ = os.RemoveAll(dir) })
	return dir
}

// scaled applies -scale to a count.
func (t *trial) scaled(n int) int { return max(int(float64(n)*t.scale), 1) }

// await returns once progress reaches want, and fails if it stands still for long.
func (t *trial) await(want int, progress func() int) {
	last, moved := -1, time.Now()
	for {
		got := progress()
		switch {
		case got >= want:
			return
		case got != last:
			last, moved = got, time.Now()
		case time.Since(moved) > 30*time.Second:
			check(fmt.Errorf("stuck at %d of %d messages", got, want))
		}
		check(context.Cause(t.ctx))
		time.Sleep(200 * time.Microsecond)
	}
}

// timed returns the seconds that f takes.
func (t *trial) timed(f func()) float64 {
	if t.cpu {
		start := cpuTime()
		f()
		return (cpuTime() - start).Seconds()
	}
	start := time.Now()
	f()
	return time.Since(start).Seconds()
}

// repeat calls f for the trial's length and returns its figures.
func (t *trial) repeat(f func() float64) (each []float64) {
	for start := time.Now(); len(each) == 0 || time.Since(start) < t.length; {
		each = append(each, f())
	}
	return each
}

// each returns the mean seconds of a call to f, which is too short to time alone.
func (t *trial) each(f func(i int)) float64 {
	calls := 0
	took := t.timed(func() {
		for start := time.Now(); calls == 0 || time.Since(start) < t.length; {
			for range 100 {
				f(calls)
				calls++
			}
		}
	})
	return took / float64(calls)
}

// liveHeap returns the bytes of reachable objects and of goroutine stacks.
func liveHeap() float64 {
	runtime.GC()
	runtime.GC() // the second empties sync.Pools
	var m runtime.MemStats
	runtime.ReadMemStats(&m)
	return float64(m.HeapAlloc + m.StackInuse)
}

var errDiffer = errors.New("the messages that arrived are not those that were sent")
