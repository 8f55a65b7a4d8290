// Talks to the JSON API, and makes links within the page.

// Not the page's own URL, which may hold a password that fetch would refuse.
const base = location.origin + location.pathname + 'api/';

const search = query => new URLSearchParams(Object.entries(query).filter(([, v]) => v != null && v !== '')).toString();

// A browser would resolve the names . and .. as steps in the path, so they go in the query.
function address(path, query = {}) {
  const segments = path.filter(s => s != null).map((name, i) => {
    if (name !== '.' && name !== '..') return encodeURIComponent(name);
    query = { ...query, [`segment${i}`]: name };
    return '-';
  });
  return `${base}${segments.join('/')}?${search(query)}`;
}

// Integers beyond a double's precision keep their digits.
const exact = (_, value, context) =>
  (Number.isInteger(value) && !Number.isSafeInteger(value) && context ? JSON.rawJSON(context.source) : value);

export async function call(method, path, { query, body } = {}) {
  const response = await fetch(address(path, query), {
    method,
    body: typeof body === 'object' ? JSON.stringify(body) : body,
    headers: { 'Content-Type': 'application/json' },
    signal: method === 'GET' ? AbortSignal.timeout(15000) : null,
  }).catch(() => {
    throw new Error('The broker does not answer.');
  });
  const json = response.headers.get('Content-Type')?.startsWith('application/json');
  const answer = json ? JSON.parse(await response.text(), exact) : null;
  if (!response.ok) throw Object.assign(new Error(answer?.reason ?? `The server answered ${response.status}.`), { status: response.status });
  return answer;
}

export const get = (path, query) => call('GET', path, { query });

export const download = path => address(path);

export function here() {
  const [view, query] = location.hash.replace(/^#\/?/, '').split('?');
  return { view: view || 'overview', params: Object.fromEntries(new URLSearchParams(query)) };
}

// link keeps the chosen vhost, unless params has its own.
export function link(view, params = {}) {
  const query = search({ scope: here().params.scope, ...params });
  return `#/${view}${query && '?'}${query}`;
}

export const queueLink = (vhost, name) => link('queue', { vhost, name });
export const exchangeLink = (vhost, name) => link('routing', { vhost, exchange: name || 'amq.default' });
