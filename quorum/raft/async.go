package raft

import (
	"context"
	"log/slog"
	"sync"
	"time"
)

// signal wakes the reader of a channel with a buffer of one.
func signal(c chan<- struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}

// sleep reports false if ctx ended first.
func sleep(ctx context.Context, d time.Duration) bool {
	timer := time.NewTimer(d)
	defer timer.Stop()
	select {
	case <-ctx.Done():
		return false
	case <-timer.C:
		return true
	}
}

// A worker runs tasks one at a time, in order, and has no goroutine while idle.
type worker struct {
	wg      *sync.WaitGroup
	mu      sync.Mutex
	tasks   []func()
	running bool
}

func (w *worker) do(task func()) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.tasks = append(w.tasks, task)
	if !w.running {
		w.running = true
		w.wg.Go(w.run)
	}
}

// wait returns when the tasks given so far are done.
func (w *worker) wait() {
	done := make(chan struct{})
	w.do(func() { close(done) })
	<-done
}

func (w *worker) run() {
	for {
		w.mu.Lock()
		tasks := w.tasks
		w.tasks, w.running = nil, len(tasks) > 0
		w.mu.Unlock()
		if len(tasks) == 0 {
			return
		}
		for i, task := range tasks {
			tasks[i] = nil
			task()
		}
	}
}

// throttledLog repeats each warning at most every ten seconds, for conditions
// that are met again on every heartbeat.
type throttledLog struct {
	log  *slog.Logger
	mu   sync.Mutex
	last map[string]time.Time
}

func (t *throttledLog) warn(message string, args ...any) {
	t.mu.Lock()
	due := time.Since(t.last[message]) >= 10*time.Second
	if due {
		if t.last == nil {
			t.last = map[string]time.Time{}
		}
		t.last[message] = time.Now()
	}
	t.mu.Unlock()
	if due {
		t.log.Warn(message, args...)
	}
}
