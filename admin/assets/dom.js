// Builds and updates elements. Strings only ever become text nodes and attribute values, and the
// page's content security policy forbids the calls that would parse them as markup.

const svgTags = new Set(['svg', 'g', 'path', 'rect', 'circle', 'line', 'text', 'title', 'defs', 'marker']);
const events = ['onclick', 'oninput', 'onchange', 'onsubmit', 'onpointermove', 'onpointerleave'];

// h('td.number', {title: 'x'}, child, ...) makes an element. The attributes are optional, and
// children that are null, undefined or false are left out.
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split('.');
  const element = svgTags.has(tag) ? document.createElementNS('http://www.w3.org/2000/svg', tag) : document.createElement(tag);
  const { class: more, ...attributes } = children[0]?.constructor === Object ? children.shift() : {};
  if (more) classes.push(more);
  if (classes.length) element.setAttribute('class', classes.join(' '));
  for (const [name, value] of Object.entries(attributes)) {
    if (events.includes(name)) element[name] = value;
    else if (present(value)) element.setAttribute(name, value === true ? '' : value);
  }
  for (const child of children.flat(Infinity)) if (present(child)) element.append(child);
  return element;
}

const present = value => value != null && value !== false;

// update gives parent these children, keeping the nodes that it can, so that a refresh disturbs
// neither the focus, a selection nor what is being typed.
export function update(parent, children) {
  children = children.flat(Infinity).filter(present);
  children.forEach((fresh, i) => {
    const old = parent.childNodes[i];
    if (!old) parent.append(fresh);
    else if (old.nodeName !== fresh.nodeName) old.replaceWith(fresh);
    else if (old.nodeType === Node.TEXT_NODE) {
      if (old.data !== fresh.data) old.data = fresh.data;
    } else patch(old, fresh);
  });
  while (parent.childNodes.length > children.length) parent.lastChild.remove();
}

function patch(old, fresh) {
  const value = fresh.value;
  for (const name of old.getAttributeNames()) if (name !== 'open' && !fresh.hasAttribute(name)) old.removeAttribute(name);
  for (const a of fresh.attributes) if (old.getAttribute(a.name) !== a.value) old.setAttribute(a.name, a.value);
  for (const name of events) old[name] = fresh[name];
  update(old, [...fresh.childNodes]);
  if (old.matches('input, select') && old !== document.activeElement) old.value = value;
}
