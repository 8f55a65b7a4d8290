// The list of queues and streams.

import { queueLink } from './api.js';
import { rateOf, record, sparkline } from './chart.js';
import { h } from './dom.js';
import * as format from './format.js';
import { badge, empty, Listing, number, problemBadges, table } from './parts.js';

export function queueTable(page, rows, listing) {
  const figure = (label, sort, of, show, title) =>
    ({ label, sort, title, number: true, cell: q => number(q.state === 'down' ? null : of(q), show) });
  const ofQueue = name => q => (q.stream ? null : q[name]);
  const perSecond = (label, name) => figure(label, `message_stats.${name}_details.rate`, q => rateOf(q.message_stats, name), format.rate);
  return table([
    { label: 'Name', sort: 'name', class: 'wide', cell: q => [h('a.name', { href: queueLink(q.vhost, q.name) }, q.name), q.stream && badge('stream')] },
    rows.some(q => q.vhost !== (page.params.scope ?? '/')) && { label: 'Vhost', sort: 'vhost', class: 'muted', cell: q => q.vhost },
    rows.some(q => q.node !== 'local') && { label: 'Leader', sort: 'leader', class: 'muted', cell: q => q.leader || '–' },
    { label: 'State', sort: 'severity', largestFirst: true, cell: q => (q.problems.length ? problemBadges(q) : h('span.muted', activity(q))) },
    { label: '', class: 'trend', cell: q => sparkline(q.points, q.stream ? 'lag' : 'total') },
    figure('Ready', 'messages_ready', q => q.messages_ready, format.count, 'Waiting for a consumer, or kept by a stream'),
    figure('Unacked', 'messages_unacknowledged', ofQueue('messages_unacknowledged'), format.count, 'With consumers'),
    figure('Delayed', 'messages_delayed', ofQueue('messages_delayed'), format.count, 'Waiting for a delay or a retry'),
    rows.some(q => q.stream) && figure('Lag', 'lag', q => (q.stream ? q.lag : null), format.count, 'How far the slowest group is behind'),
    figure('Oldest', 'oldest_message_age', q => q.oldest_message_age || null, format.duration, 'Age of the oldest ready message'),
    figure('Consumers', 'consumers', q => q.consumers),
    perSecond('In/s', 'publish'),
    perSecond('Acked/s', 'ack'),
  ], rows, listing);
}

export const activity = q => (['publish', 'deliver', 'ack'].some(name => rateOf(q.message_stats, name)) ? 'Flowing' : 'Idle');

const filters = {
  '': ['All', {}, 'No queue has been declared yet.'],
  problems: ['Need attention', { problems: true }, 'No queue needs attention.'],
  streams: ['Streams', { type: 'stream' }, 'No stream has been declared yet.'],
};

export default function queues(page) {
  const listing = new Listing(page, page.params.show === 'problems' ? '-severity' : 'name');
  const chosen = () => (Object.hasOwn(filters, page.params.show) ? page.params.show : '');
  let list;

  async function load() {
    const answer = await listing.load(['queues', page.params.scope], { ...filters[chosen()][1], node: page.params.node });
    return () => {
      list = answer;
      for (const q of list.items) q.points = record([q.vhost, q.name], q, q.message_stats);
    };
  }

  const render = () => h('section.card',
    h('div.heading', listing.search('Find a queue'),
      h('div.segments', Object.entries(filters).map(([show, [label]]) =>
        h('button', { 'aria-pressed': String(show === chosen()), onclick: () => page.set({ show, page: null }) }, label))),
      page.params.node && h('button', { title: 'Show those of every node', onclick: () => page.set({ node: null, page: null }) }, `Led by ${page.params.node} ×`),
      listing.pager(list)),
    list.item_count ? queueTable(page, list.items, listing) : empty(page.params.find ? `No name contains “${page.params.find}”.` : filters[chosen()][2]),
    list.page_count > 1 && h('div.heading', listing.pager(list)));

  return { title: 'Queues', load, render };
}
