// Shows the messages at the head of a queue, without consuming them.

import { call, queueLink } from './api.js';
import { h } from './dom.js';
import * as format from './format.js';
import { badge, card, empty, facts, table } from './parts.js';

const bodyLimit = 50_000;

export class Peek {
  asked = false;
  count = 10;
  messages = null;
  place = {}; // in a stream: partition and offset

  constructor(page, path) {
    this.page = page;
    this.path = path;
  }

  get hasDeadLetters() { return this.messages?.some(m => m.deaths.length); }

  async load() {
    this.asked = true;
    const body = { count: this.count, ackmode: 'ack_requeue_true', encoding: 'auto', truncate: bodyLimit, ...this.place };
    try {
      this.messages = await call('POST', [...this.path, 'get'], { body });
      this.error = null;
      this.time = Date.now();
    } catch (error) {
      this.error = error.message;
    }
    this.page.render();
  }

  moveTo(place) {
    this.place = place;
    this.load();
  }

  streamControls({ partitions }) {
    const { partition = 0, offset } = this.place;
    return [
      partitions.length > 1 && h('select', { 'aria-label': 'Partition', onchange: e => this.moveTo({ partition: Number(e.target.value) }) },
        partitions.map((_, i) => h('option', { value: i, selected: i === partition }, `Partition ${i}`))),
      h('input.offset', {
        type: 'number', min: 0, value: offset ?? '', placeholder: 'Newest', 'aria-label': 'From offset',
        title: `Offsets ${partitions[partition].first} to ${partitions[partition].next - 1}`,
        onchange: e => this.moveTo({ partition, offset: e.target.value ? Number(e.target.value) : null }),
      }),
    ];
  }

  render(q) {
    const title = q.stream ? 'Messages' : 'Next messages';
    if (!q.may.peek) return card(title, null, empty('You are not allowed to read this queue’s messages.'));
    const onchange = event => {
      this.count = Number(event.target.value);
      this.load();
    };
    return card(title,
      h('div.actions',
        h('span.muted', this.time && `Copies taken at ${format.clock(this.time)}; nothing is consumed`),
        q.stream && this.streamControls(q.stream),
        h('select', { 'aria-label': 'How many messages', onchange }, [10, 50, 200].map(n => h('option', { selected: n === this.count }, n))),
        h('button', { onclick: () => this.load() }, 'Peek again')),
      this.error ? h('p.notice.error', this.error)
        : this.messages?.length ? h('div.messages', this.messages.map(m => message(q.vhost, m)))
          : empty(this.asked && !this.messages ? 'Looking…' : q.stream ? 'No message is there.' : 'No message is ready.'));
  }
}

function message(vhost, m) {
  const { headers = {}, timestamp, ...properties } = m.properties;
  const binary = m.payload_encoding === 'base64';
  const [death] = m.deaths;
  // The history has a table of its own.
  const shown = Object.entries(headers).filter(([name]) => !death || !/^x-(death$|(first|last)-death-)/.test(name));
  return h('details.message',
    h('summary',
      h('code.key', m.offset != null && h('span.muted', `${m.offset} `), m.routing_key || '(no key)'),
      h('span.gist',
        death && badge(format.reasons[death.reason], 'warning'),
        m.attempt > 1 && badge(`attempt ${m.attempt}`, 'info'),
        death?.error ? h('span.cause', death.error) : h('code.muted', binary ? 'binary' : m.payload.slice(0, 200))),
      h('span.muted', format.bytes(m.payload_bytes))),
    h('div.opened',
      death && table([
        { label: 'Died in', class: 'name', cell: d => h('a.name', { href: queueLink(vhost, d.queue) }, d.queue) },
        { label: 'Why', cell: d => format.reasons[d.reason] },
        { label: 'Times', number: true, cell: d => d.count },
        { label: 'Last', cell: d => format.moment(d.last) },
        { label: 'Error', class: 'wide', cell: d => h('span.cause', d.error) },
      ], m.deaths),
      h('div.pair',
        facts([
          ['exchange', format.exchangeName(m.exchange)], ['routing_key', m.routing_key], ['ordering_key', m.ordering_key],
          ['timestamp', timestamp && format.moment(timestamp * 1000)], ...Object.entries(properties),
          ...shown.map(([name, value]) => [h('code', name), format.value(value)]),
        ]),
        h('div', h('pre', binary ? hex(m.payload) : format.indent(m.payload) || '(empty)'),
          m.payload_bytes > (binary ? hexLimit : bodyLimit) && h('small', `Only the start of ${format.bytes(m.payload_bytes)} is shown.`)))));
}

const hexLimit = 1536;

function hex(base64) {
  const rows = atob(base64.slice(0, hexLimit / 3 * 4)).match(/[^]{1,16}/g) ?? [];
  const digits = row => [...row].map(c => c.charCodeAt(0).toString(16).padStart(2, '0')).join(' ');
  return rows.map(row => `${digits(row).padEnd(49)}${row.replace(/[^ -~]/g, '·')}`).join('\n');
}
