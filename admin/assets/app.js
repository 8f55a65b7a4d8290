// Chooses the view, and keeps it fresh while the tab is visible.
//
// A view is a function of the page, which returns {title, load, render}.

import { get, here, link } from './api.js';
import { h, update } from './dom.js';
import { clock } from './format.js';
import cluster from './cluster.js';
import connections from './connections.js';
import overview from './overview.js';
import queue from './queue.js';
import queues from './queues.js';
import routing from './routing.js';

const views = new Map(Object.entries({ overview, queues, queue, routing, connections, cluster }));
const tabs = { overview: 'Overview', queues: 'Queues', routing: 'Routing', connections: 'Connections', cluster: 'Nodes' };
const interval = 2000;
const [top, main] = ['top', 'view'].map(id => document.getElementById(id));

let view, loadedAt, failure, timer;
let turn = 0;
let live = true;

const page = {
  user: null,
  vhosts: [],
  get params() { return here().params; },
  // set changes the view's parameters in the URL, so that what is shown can be shared.
  set(changes) {
    history.replaceState(null, '', link(here().view, { ...page.params, ...changes }));
    return refresh();
  },
  refresh,
  render,
};

async function refresh() {
  const mine = ++turn;
  clearTimeout(timer);
  let error = null;
  try {
    page.user ??= await get(['whoami']);
    if (!loadedAt) page.vhosts = (await get(['vhosts'], { columns: 'name', disable_stats: true })).map(v => v.name);
    const show = await view.load();
    if (mine === turn) show();
  } catch (e) {
    error = e;
  }
  if (mine !== turn) return;
  // A rate takes two looks, so the second comes early.
  if (live && !document.hidden) timer = setTimeout(refresh, loadedAt || error ? interval : interval / 4);
  failure = error;
  if (!error) loadedAt = Date.now();
  render();
}

function render() {
  update(top, header());
  const gone = failure?.status === 404;
  update(main, [
    h('div', failure && h('p.notice.error', { role: 'alert' },
      gone ? `“${view.title}” does not exist, or has been deleted.` : failure.message,
      !gone && loadedAt && ` These figures are from ${clock(loadedAt)}.`)),
    loadedAt && !gone && h('div.view', { class: failure && 'stale' }, view.render()),
  ]);
}

function header() {
  const { view: name, params } = here();
  const current = name === 'queue' ? 'queues' : name;
  const scope = vhost => { location.hash = link(current, { scope: vhost }); };
  const toggle = () => {
    live = !live;
    refresh();
  };
  return [
    h('a.brand', { href: link('overview') }, h('img', { src: 'assets/icon.svg', alt: '' }), 'warren'),
    h('nav', Object.entries(tabs).map(([tab, label]) => h('a', { href: link(tab), 'aria-current': tab === current && 'page' }, label))),
    h('div.session',
      page.vhosts.length > 1 && h('select', { id: 'scope', 'aria-label': 'Vhost', onchange: e => scope(e.target.value) },
        h('option', { value: '' }, 'All vhosts'),
        page.vhosts.map(v => h('option', { value: v, selected: v === params.scope }, v))),
      h('button.live', { class: failure ? 'error' : live && 'ok', onclick: toggle, title: live ? 'Stop refreshing' : 'Refresh again' },
        live ? 'Live' : 'Frozen'),
      h('span.muted', page.user?.name)),
  ];
}

function navigate() {
  view = (views.get(here().view) ?? overview)(page);
  document.title = `${view.title} · warren`;
  loadedAt = failure = null;
  main.replaceChildren();
  render();
  refresh();
}

addEventListener('hashchange', navigate);
addEventListener('resize', render);
document.addEventListener('visibilitychange', () => live && !document.hidden && refresh());
addEventListener('keydown', event => {
  const box = main.querySelector('input[type=search]');
  if (event.key === '/' && box && !event.target.matches('input, textarea')) {
    event.preventDefault();
    box.select();
  }
});
navigate();
