// Every text reaches the page through these, as a text node or an attribute, so none is ever parsed as markup.

/** Attributes that are functions are listeners. Children that are null, undefined or false are left out. */
export function h(tag, attributes = {}, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name.slice(2), value);
    else if (value != null && value !== false) element.setAttribute(name, value === true ? "" : value);
  }
  element.append(...present(children));
  return element;
}

function present(children) {
  return children.flat(Infinity).filter((child) => child != null && child !== false);
}

const shown = new WeakMap();

/** Rebuilds only if `data` has changed, so that a live run takes away neither the focus nor selected text. */
export function fill(element, data, build) {
  const signature = JSON.stringify(data);
  if (shown.get(element) === signature) return;
  shown.set(element, signature);
  const focusable = () => [...element.querySelectorAll("button, summary")];
  const focused = focusable().indexOf(document.activeElement);
  element.replaceChildren(...present([build()]));
  focusable()[focused]?.focus({ preventScroll: true });
}

/** A labelled drop-down. `show` takes pairs of a value and its text. */
export function choice(label, onChange) {
  const select = h("select", { "aria-label": label, onchange: () => onChange(select.value) });
  const element = h("label", { class: "control" }, h("span", {}, label), select);
  return {
    element,
    show(options, value) {
      fill(select, options, () => options.map(([each, text]) => h("option", { value: each }, text)));
      select.value = value ?? "";
      element.hidden = options.length < 2;
    },
  };
}

export function explanation(title, ...lines) {
  return h("div", { class: "empty" }, h("strong", {}, title), lines.map((line) => h("p", {}, line)));
}

export function zoomNotice({ ignoresZoom }) {
  const text = "These figures ignore the zoom: a report has them only for the whole run and around some of its alerts. TensorBoard has them for any steps.";
  return ignoresZoom && h("div", { class: "notice" }, h("p", {}, text));
}

/** A heading that ends in `#` is that of a column of numbers. */
export function table(headings, rows) {
  const classOf = (column) => (headings[column].endsWith("#") ? "number" : null);
  const titles = headings.map((text, column) => h("th", { class: classOf(column) }, text.replace(/#$/, "")));
  const lines = rows.map((cells) => h("tr", {}, cells.map((cell, column) => h("td", { class: classOf(column) }, cell))));
  return h("table", {}, h("thead", {}, h("tr", {}, titles)), h("tbody", {}, lines));
}

export function bar(share, text) {
  return h("span", { class: "bar", style: `--share: ${Math.round(100 * (share || 0))}%` }, text);
}

export function colour(name) {
  return getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
}
