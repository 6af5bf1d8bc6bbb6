// The pieces that panels are made of. Strings become text nodes, never markup.

const SVG = "http://www.w3.org/2000/svg";

/** `el("td.figure", {title}, child, ...)`. The properties are optional; empty children drop out. */
export function el(description, ...children) {
  const [tag, ...classes] = description.split(".");
  const node = document.createElement(tag);
  node.classList.add(...classes.filter(Boolean));
  if (children[0]?.constructor === Object) {
    const { style, ...properties } = children.shift();
    Object.assign(node, properties);
    Object.assign(node.style, style);
  }
  node.append(...present(children));
  return node;
}

/** Later than this is no time, but stands for no end. */
export const ENDLESS = 2 ** 37;

export const present = (children) => children.flat(Infinity).filter((child) => child || child === 0);
export const percent = (share) => `${100 * share}%`;
export const number = (value) => value?.toLocaleString("en", { maximumFractionDigits: 2 }) ?? "";
export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
export const badge = (tone, text) => el(`span.badge.${tone}`, text);
export const swatch = (kind) => el(`i.swatch.${kind}`);
export const empty = (text) => el("p.empty", text);

/** The two largest units, such as "2d 4h". */
export function duration(seconds) {
  const whole = Math.max(0, Math.round(seconds));
  const amounts = [whole / 86400, (whole / 3600) % 24, (whole / 60) % 60, whole % 60].map(Math.floor);
  const first = amounts.findIndex(Boolean);
  const parts = amounts.map((amount, unit) => amount && `${amount}${"dhms"[unit]}`);
  return first < 0 ? "0s" : parts.slice(first, first + 2).filter(Boolean).join(" ");
}

export function clock(time, options = {}) {
  const usual = { hour: "2-digit", minute: "2-digit", hourCycle: "h23" };
  return new Date(1000 * time).toLocaleString("en-GB", { ...usual, ...options });
}

export const dated = (time) => clock(time, { weekday: "short", day: "numeric", month: "short" });

export function meter(share, mark) {
  const fill = el("i", { style: { width: percent(Math.min(share || 0, 1)) } });
  return el("span.meter", fill, mark ? el("u", { style: { left: percent(Math.min(mark, 1)) } }) : null);
}

/** Filled shapes, each a class and its points, with both axes from 0 to 1. */
export function areas(shapes) {
  const svg = document.createElementNS(SVG, "svg");
  svg.setAttribute("viewBox", "0 0 1 1");
  svg.setAttribute("preserveAspectRatio", "none");
  for (const [kind, points] of shapes) {
    const polygon = svg.appendChild(document.createElementNS(SVG, "polygon"));
    polygon.setAttribute("class", kind);
    polygon.setAttribute("points", points.map(([x, y]) => `${x},${1 - y}`).join(" "));
  }
  return svg;
}

/** A column is its title, its classes, and a function from a row to the cell's content. */
export function table(columns, rows) {
  const cell = ([title, classes, read], row) => {
    const td = el(`td.${classes}`, el("div", [read(row)]));
    td.dataset.title = title;
    return td;
  };
  const head = el("thead", el("tr", columns.map(([title, classes]) => el(`th.${classes}`, title))));
  const body = el("tbody", rows.map((row) => el("tr", columns.map((column) => cell(column, row)))));
  return el("div.scroll", el("table", head, body));
}
