// The AMQP connections.

import { call } from './api.js';
import { rateOf } from './chart.js';
import { h } from './dom.js';
import * as format from './format.js';
import { act, badge, confirm, empty, Listing, number, table } from './parts.js';

export default function connections(page) {
  const listing = new Listing(page, 'name');
  let list;

  async function load() {
    const { scope } = page.params;
    const answer = await listing.load(scope ? ['vhosts', scope, 'connections'] : ['connections']);
    return () => { list = answer; };
  }

  async function close(c) {
    const text = `What ${c.user_provided_name || c.name} has not acknowledged goes back to its queues. Most clients connect again by themselves.`;
    if (!await confirm({ title: 'Close this connection?', text, verb: 'Close', danger: true })) return;
    await act(page, async () => {
      await call('DELETE', ['connections', c.name]);
      return 'The connection is closed.';
    });
  }

  const client = ({ client_properties: { product, version } }) => [product, version].filter(Boolean).map(format.value).join(' ');
  const traffic = (label, name) =>
    ({ label, number: true, sort: `${name}_details.rate`, cell: c => number(rateOf(c, name), n => `${format.bytes(n)}/s`) });
  const columns = () => [
    { label: 'Connection', sort: 'name', class: 'wide', cell: c => [h('div.name', c.user_provided_name || c.name), c.user_provided_name && h('small', c.name)] },
    { label: 'User', sort: 'user', cell: c => c.user },
    page.vhosts.length > 1 && { label: 'Vhost', sort: 'vhost', class: 'muted', cell: c => c.vhost },
    { label: 'Client', class: 'wide muted', cell: client },
    { label: 'State', sort: 'state', cell: c => [c.state === 'blocked' ? badge('Blocked', 'error', 'It waits for room to publish') : h('span.muted', 'Running'), c.ssl && badge('TLS')] },
    { label: 'Channels', sort: 'channels', number: true, cell: c => number(c.channels) },
    traffic('From client', 'recv_oct'),
    traffic('To client', 'send_oct'),
    { label: 'Open for', sort: 'connected_at', number: true, cell: c => format.duration(Math.max(Date.now() - c.connected_at, 1000) / 1000) },
    { label: '', number: true, cell: c => c.may.close && h('button.danger', { onclick: () => close(c) }, 'Close…') },
  ];

  const render = () => h('section.card',
    h('div.heading', listing.search('Find a connection'), listing.pager(list)),
    list.item_count ? table(columns(), list.items, listing)
      : empty(page.params.find ? `No name contains “${page.params.find}”.` : 'No AMQP client is connected. Go code in the broker’s process needs no connection.'));

  return { title: 'Connections', load, render };
}
