// Pieces that several views share.

import { get } from './api.js';
import { h } from './dom.js';
import * as format from './format.js';

export const card = (title, extra, ...content) => h('section.card', h('div.heading', h('h2', title), extra), content);

export const tile = (label, value, note, tone) => h('div.tile', { class: tone }, h('span', label), h('b', value), h('small', note));

export const badge = (text, tone, title) => h('span.badge', { class: tone, title }, text);

export const empty = (...text) => h('p.empty', text);

export const number = (n, show = format.count) => h('span', { class: !n && 'zero' }, n == null ? '–' : show(n));

export const facts = pairs => h('dl', pairs.filter(p => p && p[1] != null && p[1] !== '').map(([name, value]) => [h('dt', name), h('dd', value)]));

export function meter(used, limit) {
  const share = Math.min(used / limit, 1);
  return h('svg.meter', { class: share > 0.9 ? 'error' : share > 0.7 && 'warning', 'aria-hidden': 'true' }, h('rect', { width: `${100 * share}%`, height: 6 }));
}

export const problemBadges = q => q.problems.map(p => badge(p.title, p.level, p.detail));

// table takes columns of {label, cell, number, sort}. Those with sort need a listing.
export function table(columns, rows, listing) {
  columns = columns.filter(Boolean);
  const kind = c => (c.number ? 'number' : c.class);
  const heading = c => (listing && c.sort
    ? h('th', { class: kind(c), title: c.title, 'aria-sort': listing.order(c.sort) }, h('button', { onclick: () => listing.sortBy(c) }, c.label))
    : h('th', { class: kind(c), title: c.title }, c.label));
  return h('div.scroll', h('table',
    h('thead', h('tr', columns.map(heading))),
    h('tbody', rows.map(row => h('tr', columns.map(c => h('td', { class: kind(c) }, c.cell(row))))))));
}

// A Listing is a list that the server filters, sorts and cuts into pages, as the URL says.
export class Listing {
  static size = 50;

  constructor(page, defaultSort) {
    this.page = page;
    this.defaultSort = defaultSort;
    this.typed = page.params.find ?? '';
  }

  // sort is a field's name, after a minus sign if the largest come first.
  get sort() { return this.page.params.sort ?? this.defaultSort; }

  order(field) { return { [field]: 'ascending', [`-${field}`]: 'descending' }[this.sort]; }

  sortBy({ sort, number, largestFirst = number }) {
    const descending = this.order(sort) ? this.order(sort) === 'ascending' : largestFirst;
    this.page.set({ sort: descending ? `-${sort}` : sort, page: null });
  }

  async load(path, query) {
    const { page = 1, find } = this.page.params;
    query = { ...query, name: find, page_size: Listing.size, sort: this.sort.replace(/^-/, ''), sort_reverse: this.sort.startsWith('-') };
    try {
      return await get(path, { ...query, page });
    } catch (error) {
      if (error.status !== 400 || page === 1) throw error;
      return get(path, { ...query, page: 1 }); // the list has shrunk
    }
  }

  search(label) {
    const oninput = event => {
      this.typed = event.target.value;
      clearTimeout(this.timer);
      this.timer = setTimeout(() => event.target.isConnected && this.page.set({ find: this.typed, page: null }), 120);
    };
    return h('input', { type: 'search', placeholder: `${label}  ( / )`, 'aria-label': label, value: this.typed, oninput });
  }

  pager({ page, page_count: pages, item_count: shown, filtered_count: all }) {
    const first = (page - 1) * Listing.size;
    const go = (label, name, to) => h('button', { disabled: to < 1 || to > pages, 'aria-label': name, onclick: () => this.page.set({ page: to }) }, label);
    return h('div.pager',
      h('span.muted', all > 0 && `${format.count(first + 1)}–${format.count(first + shown)} of ${format.count(all)}`),
      pages > 1 && [go('‹', 'Previous page', page - 1), go('›', 'Next page', page + 1)]);
  }
}

// confirm resolves to the values of the dialog's fields, or to null if the user declines.
export function confirm({ title, text, verb, danger, fields }) {
  const dialog = document.getElementById('dialog');
  const form = h('form', { method: 'dialog' }, h('h2', title), h('p', text), fields,
    h('div.actions',
      h('button', { type: 'button', autofocus: danger, onclick: () => dialog.close() }, 'Cancel'),
      h('button', { value: 'yes', class: danger ? 'danger solid' : 'solid' }, verb)));
  dialog.replaceChildren(form);
  dialog.returnValue = '';
  dialog.showModal();
  return new Promise(resolve => {
    dialog.onclose = () => resolve(dialog.returnValue === 'yes' ? Object.fromEntries(new FormData(form)) : null);
  });
}

let toastTimer;

// act runs a change, which returns what to tell the user, and then refreshes the page.
export async function act(page, change) {
  const toast = document.getElementById('toast');
  const say = (text, tone) => toast.replaceChildren(h('p.notice', { class: tone }, text));
  clearTimeout(toastTimer);
  say('Working…');
  let stay = 5000;
  try {
    say(await change(), 'ok');
  } catch (error) {
    say(error.message, 'error');
    stay = 15000;
  }
  toastTimer = setTimeout(() => toast.replaceChildren(), stay);
  await page.refresh();
}
