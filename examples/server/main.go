// Server runs a broker for AMQP 0-9-1 clients in any language.
//
//	go run ./examples/server -amqp 127.0.0.1:5672 -dir data
//
// Log in as guest with the password guest, which works from loopback only. An interrupt shuts it down.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"log/slog"
	"net"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/warren/warren"
	"github.com/warren/warren/access"
	"github.com/warren/warren/amqpserver"
)

type options struct {
	amqp, dir string
}

func main() {
	var o options
	flag.StringVar(&o.amqp, "amqp", "127.0.0.1:5672", "`HOST:PORT` to serve AMQP on")
	flag.StringVar(&o.dir, "dir", "", "`PATH` of the folder to store in; without one, everything is in memory")
	if flag.Parse(); flag.NArg() > 0 {
		flag.Usage()
		os.Exit(2)
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	context.AfterFunc(ctx, stop) // a second interrupt kills it
	if err := run(ctx, o, os.Stdout); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

// run serves until ctx ends. Once clients can connect, it writes the address to out.
func run(ctx context.Context, o options, out io.Writer) (err error) {
	logger := slog.Default()
	cfg := warren.Config{Logger: logger}
	var broker *warren.Broker
	if o.dir == "" {
		broker, err = warren.New(cfg)
	} else {
		broker, err = warren.Open(ctx, o.dir, cfg)
	}
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, broker.Close()) }()

	users := access.Guest()
	listener, err := net.Listen("tcp", o.amqp)
	if err != nil {
		return err
	}
	server := &amqpserver.Server{Broker: broker, Users: users, Logger: logger}
	failed := make(chan error, 1)
	go func() { failed <- server.Serve(listener) }()
	fmt.Fprintf(out, "serving amqp://%s/\n", listener.Addr())

	select {
	case err = <-failed:
	case <-ctx.Done():
	}
	deadline, cancel := context.WithTimeout(context.Background(), 10*time.Second)
	defer cancel()
	return errors.Join(err, server.Shutdown(deadline))
}
