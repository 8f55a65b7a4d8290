// One queue or stream: what is wrong with it, its figures and messages, and what can be done.

import { call, exchangeLink, get, link, queueLink } from './api.js';
import { chart, depthSeries, rateOf, rateSeries, record } from './chart.js';
import { h } from './dom.js';
import * as format from './format.js';
import { Peek } from './messages.js';
import { act, badge, card, confirm, empty, facts, meter, number, table, tile } from './parts.js';
import { activity } from './queues.js';

export default function queue(page) {
  const { vhost = '/', name = '' } = page.params;
  const path = ['queues', vhost, name];
  const peek = new Peek(page, path);
  let q, bindings, points = [];

  async function load() {
    const answers = await Promise.all([get(path), get([...path, 'bindings'], { page: 1, page_size: 20 })]);
    return () => {
      [q, bindings] = answers;
      if (q.state !== 'down') points = record([vhost, name], q, q.message_stats);
      if (q.may.peek && q.messages_ready && !peek.asked) peek.load();
    };
  }

  const pause = () => act(page, async () => {
    const verb = q.paused ? 'resume' : 'pause';
    await call('POST', [...path, verb]);
    return `Deliveries are ${verb}d.`;
  });

  async function purge() {
    const text = `This deletes the ${format.plural(q.messages_ready + q.messages_delayed, 'message')} waiting in it, and any that arrive before you confirm. It cannot be undone.`;
    if (!await confirm({ title: `Purge “${name}”?`, text, verb: 'Purge', danger: true })) return;
    await act(page, async () => {
      await call('DELETE', [...path, 'contents']);
      return 'The queue is purged.';
    });
    peek.load();
  }

  async function redrive() {
    const answer = await confirm({
      title: `Redrive “${name}”?`,
      text: 'Each dead letter goes back to the queue in which it last died, and starts again at its first attempt.',
      fields: h('label', 'How many', h('input', { type: 'number', name: 'count', min: 1, placeholder: `all ${format.count(q.messages_ready)}` })),
      verb: 'Redrive',
    });
    if (!answer) return;
    await act(page, async () => {
      const { moved } = await call('POST', [...path, 'redrive'], { body: { count: Number(answer.count) } });
      return `Moved ${format.plural(moved, 'message')} back.`;
    });
    peek.load();
  }

  function actions() {
    const button = (label, allowed, useful, onclick, kind) =>
      h('button', { onclick, class: kind, disabled: !allowed || !useful, title: !allowed && 'You are not allowed to do this' }, label);
    const up = q.state !== 'down';
    const dead = peek.hasDeadLetters || q.problems.some(p => p.code === 'dead_letters');
    return h('div.actions',
      h('a.button', { href: link('routing', { vhost, queue: name }) }, 'Show routing'),
      q.type !== 'stream' && [
        button(q.paused ? 'Resume' : 'Pause', q.may.pause, up, pause, q.paused && 'solid'),
        dead && button('Redrive…', q.may.redrive, q.messages_ready, redrive, 'solid'),
        button('Purge…', q.may.purge, q.messages_ready + q.messages_delayed, purge, 'danger'),
      ]);
  }

  function tiles() {
    const limit = q.settings.max_length;
    const stats = q.message_stats;
    return h('div.tiles',
      tile(q.stream ? 'Kept' : 'Ready', format.count(q.messages_ready), limit > 0 ? [meter(q.messages_ready, limit), ` of ${format.count(limit)}`] : format.bytes(q.message_bytes)),
      q.stream ? tile('Lag', format.count(q.lag), 'of the slowest group') : [
        tile('Unacked', format.count(q.messages_unacknowledged), 'with consumers'),
        tile('Delayed', format.count(q.messages_delayed), 'for a delay or a retry'),
      ],
      tile('Oldest', q.oldest_message_age ? format.duration(q.oldest_message_age) : '–', q.stream ? 'kept message' : 'ready message'),
      tile('Consumers', format.count(q.consumers), `${format.rate(rateOf(stats, 'ack'))} acked /s`),
      tile('Dead-lettered', format.count(stats.dead_letter), `${format.count(stats.drop)} dropped`));
  }

  function deadLetters() {
    const s = q.settings;
    if (s.dead_letter_queue && !s.dead_letter_queue_exists) return ['to queue ', h('span.name', s.dead_letter_queue), h('span.muted', ', which does not exist yet')];
    if (s.dead_letter_queue) return ['to queue ', h('a.name', { href: queueLink(vhost, s.dead_letter_queue) }, s.dead_letter_queue)];
    if (!s.dead_letter_exchange) return q.stream ? null : 'are dropped';
    return ['to exchange ', h('a.name', { href: exchangeLink(vhost, s.dead_letter_exchange) }, s.dead_letter_exchange),
      s.dead_letter_routing_key != null && [' with key ', h('code', s.dead_letter_routing_key)]];
  }

  function replica(node) {
    if (!q.online.includes(node)) return badge(`${node}: down`, 'error');
    const { voter = true, lag } = q.replicas.find(r => r.name === node) ?? {};
    if (!voter) return badge(`${node}: joining`, 'info');
    return badge(lag ? `${node}: ${format.short(lag)} behind` : node, 'ok');
  }

  function settings() {
    const s = q.settings;
    const optional = (value, show) => (value == null ? null : show(value));
    return card('Settings', null, facts([
      ['Dead letters', deadLetters()],
      ['Attempts', s.max_attempts ?? 'unlimited'],
      ['Time to live', optional(s.ttl, format.duration)],
      ['Kept for', optional(s.max_age, format.duration)],
      ['Most messages', optional(s.max_length, format.count)],
      ['Most bytes', optional(s.max_bytes, format.bytes)],
      ['When full', s.overflow],
      ['Policy', q.policy],
      ['Leader', q.members.length > 1 ? q.leader || 'none' : null],
      q.members.length > 1 ? ['Replicas', q.members.map(replica)] : q.node !== 'local' && ['Node', q.node],
      ...Object.entries(q.arguments).filter(([key]) => key !== 'x-queue-type').map(([key, value]) => [h('code', key), format.value(value)]),
    ]));
  }

  function sources() {
    const rows = bindings.items.filter(b => b.source);
    const more = bindings.total_count - bindings.item_count;
    return card('Bindings', more > 0 && h('span.muted', `${format.count(more)} more`), rows.length ? table([
      { label: 'From exchange', class: 'wide', cell: b => h('a.name', { href: exchangeLink(vhost, b.source) }, b.source) },
      { label: 'Matching', class: 'wide', cell: b => h('code', b.routing_key, Object.keys(b.arguments).length > 0 && ` ${JSON.stringify(b.arguments)}`) },
    ], rows) : empty('None. Messages reach it by its name.'));
  }

  function totals() {
    const stats = q.message_stats;
    const byReason = (counts, verb) => Object.entries(format.reasons).map(([key, label]) => [`${label}, ${verb}`, counts[key] || null]);
    return card('Totals', h('span.muted', 'since the broker started'), facts([
      ['Came in', stats.publish], ['Delivered', stats.deliver], ['Acked', stats.ack], ['Retried', stats.requeue], ['Redelivered', stats.redeliver],
      ['Refused as full', q.refused || null], ['Duplicates', q.duplicates || null], ['Purged', q.purged || null],
      ...byReason(q.dead_lettered, 'dead-lettered'), ...byReason(q.dropped, 'dropped'),
    ].map(([label, n]) => [label, n == null ? null : format.count(n)])));
  }

  function groups() {
    const lags = g => h('div.chips', g.partitions.map(({ lag, offset }, partition) => h('button.badge', {
      class: lag > 0 && 'info', title: `Partition ${partition}: show the messages from offset ${offset}`, onclick: () => q.may.peek && peek.moveTo({ partition, offset }),
    }, `${partition}: ${format.count(lag)}`)));
    return card('Consumer groups', h('span.muted', format.plural(q.stream.partitions.length, 'partition')), q.stream.groups.length ? table([
      { label: 'Group', class: 'name', cell: g => g.name },
      { label: 'Members', number: true, cell: g => number(g.members) },
      { label: 'Lag', number: true, cell: g => number(g.lag) },
      { label: 'Lag by partition', class: 'wide', cell: lags },
    ], q.stream.groups) : empty('No group reads this stream.'));
  }

  const render = () => [
    h('div.title',
      h('div', h('h1.name', name),
        h('div.chips', badge(`vhost ${vhost}`), badge(q.type), !q.durable && badge('transient'), q.exclusive && badge('exclusive'),
          q.auto_delete && badge('auto-delete'), !q.problems.length && badge(activity(q), 'ok'))),
      actions()),
    h('div.stack', q.problems.map(p => h('p.notice', { class: p.level }, h('b', p.title, '. '), p.detail))),
    q.state !== 'down' && [
      tiles(),
      h('div.pair',
        chart(page, 'Messages', points, q.stream ? { ready: 'Kept', lag: 'Lag' } : depthSeries, format.count),
        chart(page, 'Per second', points, rateSeries, format.rate)),
      q.stream && groups(),
      peek.render(q),
    ],
    h('div.trio', settings(), sources(), q.state !== 'down' && totals()),
  ];

  return { title: name, load, render };
}
