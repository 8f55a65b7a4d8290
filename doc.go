// Package warren is RabbitMQ's model as a library: a message broker that runs
// inside your process.
//
// A [Broker] has vhosts. A [Vhost] has exchanges and queues. An [Exchange] routes
// each [Message] to the queues bound to it. A [Queue] keeps the message until a
// [Consumer], or a [Handler] under [Queue.Work], acknowledges it.
//
// [New] makes a broker in memory, and [Open] one that keeps its state in a folder.
//
// # Defaults
//
// The zero value of every setting is the safe choice: losing a message takes an
// explicit setting or call. When Publish returns nil, every queue that matched has
// the message, on disk if the broker is durable. When it returns an error, no queue
// has it, unless the error is [ErrUncertain]. A message that is rejected, or fails
// 20 times, moves to a queue named after its own with ".dead" added.
//
// All methods are safe for concurrent use, unless their type says otherwise.
package warren
