# The shop's messaging, among other things.
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: shop
  labels: {app: shop, app: twice}
spec:
  replicas: 2
---
apiVersion: rabbitmq.com/v1beta1
kind: RabbitmqCluster
metadata:
  name: rabbit
---
apiVersion: rabbitmq.com/v1beta1
kind: Binding
metadata:
  name: orders-to-cafe
spec:
  vhost: shop
  source: orders
  destination: café
  destinationType: queue
  routingKey: order.*
  rabbitmqClusterReference:
    name: rabbit
---
apiVersion: rabbitmq.com/v1beta1
kind: Vhost
metadata:
  name: shop
spec:
  name: shop
  defaultQueueType: quorum
  tags: [eu]
  deletionPolicy: retain
  rabbitmqClusterReference:
    name: rabbit
---
apiVersion: rabbitmq.com/v1beta1
kind: Exchange
metadata:
  name: orders
spec:
  name: orders
  vhost: shop
  type: topic
  durable: yes
  autoDelete: false
  rabbitmqClusterReference:
    name: rabbit
---
apiVersion: rabbitmq.com/v1beta1
kind: Policy
metadata:
  name: limits
spec:
  name: limits
  vhost: shop
  pattern: ^(?!amq\.)
  applyTo: quorum_queues
  priority: 2
  definition:
    delivery-limit: 3
  rabbitmqClusterReference:
    name: rabbit
---
apiVersion: v1
kind: List
items:
  - apiVersion: rabbitmq.com/v1beta1
    kind: Queue
    metadata: {name: cafe}
    spec: &queue
      name: café
      vhost: shop
      durable: true
      arguments:
        x-message-ttl: 60000
      rabbitmqClusterReference: {name: rabbit}
    status: {observedGeneration: 1}
  - apiVersion: rabbitmq.com/v1beta1
    kind: Queue
    metadata: {name: classic}
    spec:
      <<: *queue
      name: 2024-01-01
      type: classic
  - apiVersion: rabbitmq.com/v1beta1
    kind: Queue
    metadata: {name: bare}
    spec: {name: bare}
  - apiVersion: rabbitmq.com/v1beta1
    kind: Exchange
    metadata: {name: bare}
    spec: {name: bare}
---
apiVersion: rabbitmq.com/v1beta1
kind: Shovel
metadata:
  name: move
spec:
  name: move
---
