package amqpserver_test

import (
	"context"
	"fmt"
	"log"
	"net"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/warren/warren"
	"github.com/warren/warren/access"
	"github.com/warren/warren/amqpserver"
)

func must[T any](v T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return v
}

// A RabbitMQ client publishes, and Go code consumes.
func ExampleServer() {
	ctx := context.Background()
	broker := must(warren.New(warren.Config{}))
	defer broker.Close()
	emails := must(broker.DefaultVhost().DeclareQueue(ctx, "emails", warren.QueueConfig{}))

	listener := must(net.Listen("tcp", "127.0.0.1:0"))
	server := &amqpserver.Server{Broker: broker, Users: access.Guest()}
	go func() { _ = server.Serve(listener) }()
	defer server.Close()

	conn := must(amqp.Dial("amqp://guest:guest@" + listener.Addr().String()))
	defer conn.Close()
	if err := must(conn.Channel()).Publish("", "emails", false, false, amqp.Publishing{Body: []byte("welcome")}); err != nil {
		log.Fatal(err)
	}

	consumer := must(emails.Consume(ctx, warren.ConsumerConfig{AutoAck: true}))
	defer consumer.Close()
	fmt.Printf("%s\n", must(consumer.Next(ctx)).Body)
	// Output: welcome
}
