// Command conformance records scenarios from RabbitMQ and replays them against any AMQP 0-9-1 broker.
package main

import (
	"errors"
	"flag"
	"fmt"
	"os"
	"sync/atomic"

	"golang.org/x/sync/errgroup"

	"github.com/warren/warren/internal/conformance"
)

func main() {
	if err := run(); err != nil {
		fmt.Fprintln(os.Stderr, "conformance:", err)
		os.Exit(1)
	}
}

func run() error {
	var cfg conformance.Config
	flag.StringVar(&cfg.URL, "url", "", "AMQP `URL` of the broker (required)")
	flag.BoolVar(&cfg.Record, "record", false, "rewrite the files with the broker's results")
	flag.DurationVar(&cfg.Timeout, "timeout", 0, "wait for an expected result (default 5s)")
	path := flag.String("dir", "internal/conformance/scenarios", "folder of scenario files")
	pattern := flag.String("run", "", "only scenarios whose file/name/type matches `REGEX`")
	parallel := flag.Int("p", 8, "scenarios to run at once")
	flag.Usage = func() {
		fmt.Fprintln(os.Stderr, "usage: conformance -url URL [flags]")
		flag.PrintDefaults()
		fmt.Fprint(os.Stderr, "\n", conformance.Steps())
	}
	flag.Parse()
	if cfg.URL == "" || flag.NArg() > 0 || *parallel < 1 {
		flag.Usage()
		os.Exit(2)
	}
	dir, err := os.OpenRoot(*path)
	if err != nil {
		return err
	}
	defer dir.Close()
	trials, err := conformance.Load(dir.FS(), *pattern)
	if err != nil {
		return err
	}

	var failed atomic.Int64
	var group errgroup.Group
	group.SetLimit(*parallel)
	for _, t := range trials {
		group.Go(func() error {
			if err := t.Run(cfg); err != nil {
				failed.Add(1)
				fmt.Printf("FAIL %s\n%v\n", t.Name(), err)
				return errors.New("some scenarios failed")
			}
			return nil
		})
	}
	err = group.Wait()
	fmt.Printf("%d passed, %d failed\n", int64(len(trials))-failed.Load(), failed.Load())
	return errors.Join(err, conformance.Save(dir, trials))
}
