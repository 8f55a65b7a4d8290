// The picture of exchanges, bindings and dead-letter paths, and "where would this key go?".

import { call, exchangeLink, get, link, queueLink } from './api.js';
import { h } from './dom.js';
import * as format from './format.js';
import { box, layout } from './layout.js';
import { badge, empty } from './parts.js';

export default function routing(page) {
  const vhost = page.params.vhost ?? page.params.scope ?? page.vhosts[0] ?? null;
  const form = { exchange: page.params.exchange ?? '', key: page.params.key ?? '', headers: page.params.headers ?? '' };
  const where = () => vhost ?? page.vhosts[0];
  let graph, size, exchanges, route;

  // The URL cannot hold an empty key, so "try" says that there is a question.
  async function ask({ exchange, key = '', headers }) {
    try {
      JSON.parse(headers || '{}');
    } catch {
      return { error: 'The headers must be a JSON object, such as {"region": "eu"}.' };
    }
    // As text, so that long integers keep their digits.
    const body = `{"routing_key":${JSON.stringify(key)},"properties":{"headers":${headers || '{}'}}}`;
    return call('POST', ['exchanges', where(), exchange, 'route'], { body }).catch(error => ({ error: error.message }));
  }

  async function load() {
    if (where() == null) throw new Error('You have no vhost.');
    const { exchange, queue } = page.params;
    const [answer, list] = await Promise.all([
      page.params.try ? ask(page.params) : null,
      exchanges ?? get(['exchanges', where()], { columns: 'name,type' }),
    ]);
    const drawn = answer?.graph ?? await get(['graph', where()], { exchange, queue });
    return () => {
      [graph, exchanges, route] = [drawn, list, answer];
      form.exchange ||= graph.nodes.find((n, i) => n.kind === 'exchange' && !graph.edges.some(e => e.to === i))?.name || 'amq.default';
      size = graph.nodes.length && layout(graph.nodes, graph.edges);
    };
  }

  function question() {
    const field = (name, attributes) => h('input', { name, value: form[name], spellcheck: 'false', autocomplete: 'off', oninput: e => { form[name] = e.target.value; }, ...attributes });
    const onsubmit = event => {
      event.preventDefault();
      page.set({ ...form, vhost: where(), queue: null, try: 1 });
    };
    return h('section.card',
      h('div.heading', h('h2', 'Where would this key go?'), h('span.muted', 'Nothing is published')),
      h('form.question', { onsubmit },
        h('label', 'Exchange', h('select', { name: 'exchange', onchange: e => { form.exchange = e.target.value; } }, exchanges.map(x => {
          const value = x.name || 'amq.default';
          return h('option', { value, selected: value === form.exchange }, `${format.exchangeName(x.name)} · ${x.type}`);
        }))),
        h('label', 'Routing key', field('key', { placeholder: 'order.created' })),
        h('label', 'Headers', field('headers', { placeholder: '{"region": "eu"}' })),
        h('button.solid', 'Try')),
      route && h('div.answer', answer()));
  }

  function answer() {
    if (route.error) return h('p.notice.error', route.error);
    const all = route.destinations;
    if (!all.length) return h('p.notice.warning', h('b', 'Nowhere. '), 'No binding leads this message to a queue.');
    return h('p.notice.ok', h('b', `It reaches ${format.plural(all.length, 'queue')}: `),
      all.slice(0, 30).map((name, i) => [i > 0 && ', ', h('a.name', { href: queueLink(where(), name) }, name)]),
      all.length > 30 && ` and ${format.count(all.length - 30)} more`);
  }

  // missed holds for the queues that the message does not reach, and for the exchanges that lead only to those.
  function missed(n) {
    if (!route?.graph || n === graph.nodes[0]) return false;
    const ahead = new Set([graph.nodes.indexOf(n)]);
    for (const i of ahead) for (const e of graph.edges) if (e.from === i && e.kind !== 'dead_letter') ahead.add(e.to);
    return ![...ahead].some(i => graph.nodes[i].reached);
  }

  function node(n) {
    const exchange = n.kind === 'exchange';
    const name = exchange ? format.exchangeName(n.name) : n.name;
    const href = exchange ? exchangeLink(where(), n.name) : queueLink(where(), n.name);
    const focused = exchange ? (n.name || 'amq.default') === page.params.exchange : n.name === page.params.queue;
    const tone = [n.kind, n.missing ? 'missing error' : n.problem?.level, n.reached && 'reached', missed(n) && 'dim', focused && 'focus'];
    const shape = h('g.node', { class: tone.filter(Boolean).join(' '), transform: `translate(${n.x} ${n.y - box.height / 2})` },
      h('title', name, n.problem && `\n${n.problem.detail}`),
      h('rect', { ...box, rx: exchange ? box.height / 2 : 7 }),
      h('text.label', { x: exchange ? 18 : 12, y: 19 }, clip(name, 23)),
      h('text.note', { x: exchange ? 18 : 12, y: 34 }, note(n)));
    if (n.missing) return shape;
    const anchor = document.createElementNS(shape.namespaceURI, 'a');
    anchor.setAttribute('href', href);
    anchor.append(shape);
    return anchor;
  }

  function picture() {
    const dim = e => (missed(graph.nodes[e.to]) || (route?.graph && e.kind === 'dead_letter')) && 'dim';
    const arrow = kind => h('marker', { id: `arrow-${kind}`, class: kind, viewBox: '0 0 8 8', refX: 7, refY: 4, markerWidth: 8, markerHeight: 8, markerUnits: 'userSpaceOnUse', orient: 'auto-start-reverse' },
      h('path', { d: 'M0 0L8 4L0 8Z' }));
    const fanIn = e => e.back || graph.edges.filter(o => o.to === e.to).length > graph.edges.filter(o => o.from === e.from).length;
    return h('div.scroll', h('svg.graph', { viewBox: `0 0 ${size.width} ${size.height}`, width: Math.max(0.72 * size.width, Math.min(size.width, innerWidth - 90, 1390)) },
      h('defs', ['binding', 'alternate', 'dead_letter'].map(arrow)),
      graph.edges.map(e => h('g', { class: dim(e) }, h('path.edge', { class: e.kind, d: curve(e, fanIn(e)), [e.back ? 'marker-start' : 'marker-end']: `url(#arrow-${e.kind})` }))),
      graph.edges.map(e => e.labels.length > 0 && h('g', { class: dim(e) }, caption(e, fanIn(e)))),
      graph.nodes.map(node)));
  }

  function render() {
    const { exchange, queue } = page.params;
    const focus = exchange ?? queue;
    const choose = event => { location.hash = link('routing', { vhost: event.target.value }); };
    return [
      question(),
      h('section.card',
        h('div.heading',
          h('h2.name', focus ? `Around “${focus}”` : 'Exchanges and queues'),
          page.vhosts.length > 1 && !page.params.scope && h('select', { 'aria-label': 'Vhost of the picture', onchange: choose },
            page.vhosts.map(v => h('option', { value: v, selected: v === where() }, `vhost ${v}`))),
          focus && h('a', { href: link('routing', { vhost: where() }) }, 'Show all'),
          graph.omitted > 0 && badge(`${format.count(graph.omitted)} more not drawn`, 'info', 'Choose an exchange, try a key, or come here from a queue'),
          h('div.legend', h('span.binding', 'Binding'), h('span.alternate', 'Alternate'), h('span.dead_letter', 'Dead letters'))),
        size ? picture() : empty('Nothing is bound yet. Messages reach queues by their names.')),
    ];
  }

  return { title: page.params.exchange ?? page.params.queue ?? 'Routing', load, render };
}

function note(n) {
  if (n.missing) return `missing ${n.kind}`;
  if (n.kind === 'exchange') return n.omitted ? `${n.type} · to ${format.count(n.omitted)} more` : `${n.type} exchange`;
  if (n.problem?.code === 'down') return 'Down';
  const depth = `${format.short(n.messages)} ${n.type === 'stream' ? 'kept' : 'queued'}`;
  return `${depth} · ${n.problem?.title ?? format.plural(n.consumers, 'consumer')}`;
}

// clip keeps both ends of a name, since either may be what tells it from the others.
function clip(text, length) {
  const letters = [...text];
  const half = length >> 1;
  return letters.length <= length ? text : `${letters.slice(0, half).join('')}…${letters.slice(half + 1 - length).join('')}`;
}

// curve runs level at the end that has the caption.
function curve({ points, back }, atStart) {
  const level = 112;
  const shift = back ? 12 : 0; // clear of an edge the other way
  let x = points[0].x + box.width;
  let y = points[0].y + shift;
  if (points.length === 1) return `M${x} ${y}c44 10 44 -34 0 -24`;
  let d = `M${x} ${y}`;
  for (const p of points.slice(1)) {
    const from = x + (atStart && p === points[1] ? level : 0);
    const to = p.x - (!atStart && p === points.at(-1) ? level : 0);
    const middle = (from + to) / 2;
    d += `H${from}C${middle} ${y} ${middle} ${p.y + shift} ${to} ${p.y + shift}H${p.x}`;
    [x, y] = [p.x + box.width, p.y + shift];
    if (p !== points.at(-1)) d += `H${x}`;
  }
  return d;
}

// caption puts an edge's keys at the end where fewer edges meet.
function caption({ labels, count, points, back }, start) {
  const more = count > 1 ? ` +${count - 1}` : '';
  const p = start ? points[0] : points.at(-1);
  return h('text.caption', { x: start ? p.x + box.width + 12 : p.x - 12, y: p.y + (back ? 26 : -6), 'text-anchor': start ? 'start' : 'end' },
    h('title', labels.join('\n')), clip(labels[0], 18 - more.length), more);
}
