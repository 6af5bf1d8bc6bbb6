// The view is kept in the address, so that a reload, Back and a shared link all show the same.

import { el } from "./parts.js";

const NO_SUBJECT = { job: null, node: null, reservation: null, manager: null, verbose: null };

export const parameter = (name) => new URLSearchParams(location.search).get(name);

/** The part of the page that the reader changed last, whose parameters come last. */
export function latestPart() {
  const parts = [...new URLSearchParams(location.search).keys()].filter((name) => name.includes("."));
  return document.getElementById(location.hash.slice(1) || parts.at(-1)?.split(".")[0]);
}

function changed(query, changes) {
  const parameters = new URLSearchParams(query);
  for (const [name, value] of Object.entries(changes)) {
    parameters.delete(name);
    if (value !== null) parameters.append(name, value);
  }
  return String(parameters) ? `?${parameters}` : location.pathname;
}

/** A value of null removes its parameter. Steps in a row with one `gesture` are one step Back. */
export function go(changes, gesture = null) {
  const address = changed(location.search, changes);
  if (address === (location.search || location.pathname)) return;
  history[gesture && history.state === gesture ? "replaceState" : "pushState"](gesture, "", address);
  dispatchEvent(new PopStateEvent("popstate"));
}

/** A click changes this view. A new tab gets only the changes. `after` follows a click. */
export function link(changes, children, after) {
  const href = changed("", changes);
  const onclick = (event) => {
    if (event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    go(changes);
    after?.();
  };
  return el("a", { href, onclick, name: href }, children);
}

/** A link to the details of a job, a node or a reservation. */
export const linkTo = (kind, name, manager, ...children) =>
  link({ ...NO_SUBJECT, [kind]: name, manager }, children.length ? children : name);

export const linksTo = (kind, names, manager) =>
  names.flatMap((name, place) => [place > 0 && ", ", linkTo(kind, name, manager)]);

export const closeDetails = () => go(NO_SUBJECT);
