// Remembers figures while the page is open, and draws them.

import { h } from './dom.js';
import * as format from './format.js';

const longest = 10 * 60e3;
const shortest = 60e3;
const gap = 20e3; // a longer time between two points breaks the line
const histories = new Map(); // the least recently seen first

export const rateOf = (stats, name) => stats?.[`${name}_details`]?.rate ?? 0;

// record adds a point for a queue or for totals, and returns all the points so far.
export function record(key, depth, stats) {
  key = JSON.stringify(key);
  const time = Date.now();
  const points = (histories.get(key) ?? []).filter(p => p.time > time - longest);
  const point = { time, ready: depth.messages_ready, unacked: depth.messages_unacknowledged, delayed: depth.messages_delayed, total: depth.messages, lag: depth.lag };
  // The first rates are averages since somebody last looked, which may be long ago.
  if (points.length) for (const name of ['publish', 'ack', 'requeue', 'dead_letter']) point[name] = rateOf(stats, name);
  points.push(point);
  histories.delete(key);
  histories.set(key, points);
  if (histories.size > 500) histories.delete(histories.keys().next().value);
  return points;
}

export const depthSeries = { ready: 'Ready', unacked: 'Unacked', delayed: 'Delayed' };
export const rateSeries = { publish: 'In', ack: 'Acked', requeue: 'Retried', dead_letter: 'Dead-lettered' };

// roundUp gives a top for the axis whose half is round too.
function roundUp(n) {
  const unit = 10 ** Math.floor(Math.log10(Math.max(n, 1)));
  return unit * [2, 3, 4, 6, 8, 10].find(step => step * unit >= n && (unit > 1 || step !== 3));
}

function runs(points, name) {
  const found = [];
  let last;
  for (const p of points.filter(p => p[name] != null)) {
    if (!last || p.time - last.time > gap) found.push([]);
    found.at(-1).push(last = p);
  }
  return found;
}

const trace = (run, x, y) => 'M' + run.map(p => `${x(p).toFixed(1)} ${y(p).toFixed(1)}`).join('L') + 'h0.01';

let pointer = null; // how far along the charts it is, from 0 to 1

export function chart(page, title, points, series, show) {
  const names = Object.keys(series);
  const end = points.at(-1)?.time ?? Date.now();
  const span = Math.max(end - (points[0]?.time ?? end), shortest);
  const top = roundUp(Math.max(0, ...points.flatMap(p => names.map(name => p[name] ?? 0))));
  const x = p => 1000 * (1 - (end - p.time) / span);
  const distance = p => Math.abs(x(p) - 1000 * pointer);
  const chosen = pointer == null ? points.at(-1) : points.reduce((a, b) => (distance(b) < distance(a) ? b : a), points[0]);
  const point = at => {
    pointer = at;
    page.render();
  };
  const onpointermove = e => {
    const box = e.currentTarget.getBoundingClientRect();
    point((e.clientX - box.left) / box.width);
  };
  return h('section.card.chart',
    h('div.heading', h('h2', title),
      h('div.legend', names.map(name => h('span', { class: name }, series[name], ' ', h('b', chosen?.[name] == null ? '–' : show(chosen[name])))))),
    h('div.plot',
      h('div.y', [top, top / 2, 0].map(n => h('span', format.short(n)))),
      h('svg', { viewBox: '0 0 1000 100', preserveAspectRatio: 'none', role: 'img', 'aria-label': title, onpointermove, onpointerleave: () => point(null) },
        h('path.grid', { d: 'M0 0H1000M0 50H1000M0 100H1000' }),
        names.toReversed().map(name => runs(points, name).map(run => {
          const d = trace(run, x, p => 100 * (1 - p[name] / top));
          return h('g', { class: name }, name === names[0] && h('path.area', { d: `${d}V100H${x(run[0])}Z` }), h('path.line', { d }));
        })),
        pointer != null && chosen && h('path.cursor', { d: `M${x(chosen)} 0V100` })),
      h('div.x', h('span', format.clock(end - span)), h('span', format.clock(end - span / 2)), h('span', chosen && format.clock(chosen.time)))));
}

export function sparkline(points, name) {
  points = points.slice(-30);
  const top = Math.max(1, ...points.map(p => p[name] ?? 0));
  const x = p => 64 - 2.2 * (points.length - 1 - points.indexOf(p));
  return h('svg.spark', { viewBox: '0 0 65 18', class: points.at(-1)[name] ? 'ready' : 'zero', 'aria-hidden': 'true' },
    points.length > 1 && runs(points, name).map(run => h('path.line', { d: trace(run, x, p => 17 - 16 * p[name] / top) })));
}
