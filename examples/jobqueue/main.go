// Jobqueue is a job queue in a single binary, whose jobs survive a restart or a crash.
// It takes one job from each line of its input, and works until it is interrupted.
//
//	printf 'resize a.png\nresize b.png\n' | go run ./examples/jobqueue -dir data
//
// Stop it in any way and start it again: it goes on with the jobs that were not done.
package main

import (
	"bufio"
	"context"
	"errors"
	"flag"
	"fmt"
	"log"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/warren/warren"
)

var (
	dir     = flag.String("dir", "data", "where the jobs are kept")
	workers = flag.Int("workers", 2, "how many jobs run at once")
	effort  = flag.Duration("effort", time.Second, "how long a job takes")
)

func main() {
	flag.Parse()
	if err := run(); err != nil {
		log.Fatal(err)
	}
}

func run() (err error) {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	b, err := warren.Open(ctx, *dir, warren.Config{})
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, b.Close()) }()

	// A job that fails five times, even by killing the process, moves to jobs.dead.
	jobs, err := b.DefaultVhost().EnsureQueue(ctx, "jobs", warren.QueueConfig{MaxAttempts: 5})
	if err != nil {
		return err
	}
	go accept(ctx, jobs)
	// After an interrupt, Work lets the running jobs finish.
	return jobs.Work(ctx, warren.WorkConfig{Concurrency: *workers}, do)
}

func accept(ctx context.Context, jobs *warren.Queue) {
	lines := bufio.NewScanner(os.Stdin)
	for lines.Scan() {
		// Once Publish has returned nil, the job is on disk.
		if err := jobs.Publish(ctx, warren.Message{Body: lines.Bytes()}); err != nil {
			log.Printf("job %q: %v", lines.Text(), err)
			continue
		}
		fmt.Printf("accepted %s\n", lines.Text())
	}
	if err := lines.Err(); err != nil {
		log.Print("taking no more jobs: ", err)
	}
}

// do may see a job again after a crash, so it must be safe to repeat.
func do(_ context.Context, job *warren.Delivery) error {
	fmt.Printf("started %s (attempt %d)\n", job.Body, job.Attempt)
	time.Sleep(*effort)
	fmt.Printf("done %s\n", job.Body)
	return nil
}
