// A part of the page that asks the daemon for its own data, and keeps its own query.

import { clock, el, empty, number, present } from "./parts.js";

// Seconds behind the overview from which a panel says how old it is.
const STALE = 15;

export class Panel {
  /** `draw(data, panel)` returns the content of its body. */
  constructor(name, draw, query = {}) {
    Object.assign(this, { name, draw, query, root: document.getElementById(name), asked: 0 });
    let typing;
    this.root.querySelector("input")?.addEventListener("input", ({ target }) => {
      clearTimeout(typing);
      typing = setTimeout(() => this.ask({ search: target.value, offset: 0 }), 200);
    });
  }

  ask(changes) {
    Object.assign(this.query, changes);
    return this.load(true);
  }

  /** A refresh that the reader did not ask for spoils neither a selection nor a click. */
  async load(wanted = false) {
    const turn = ++this.asked;
    let response, data;
    try {
      const address = `api/${this.name}?${new URLSearchParams(this.query)}`;
      response = await fetch(address, { signal: AbortSignal.timeout(30000) });
      data = await response.json();
    } catch {
      response = null;
    }
    if (turn !== this.asked) return;
    document.getElementById("offline").hidden = Boolean(response);
    if (!response || (!wanted && this.inUse())) return;
    const focused = this.root.contains(document.activeElement) && document.activeElement.name;
    const scrolled = this.root.querySelector(".scroll")?.scrollLeft;
    this.fill(".body", response.ok ? this.draw(data, this) : empty(data.error));
    this.root.querySelector(".scroll")?.scrollTo(scrolled ?? 0, 0);
    if (focused) this.root.querySelector(`[name="${CSS.escape(focused)}"]`)?.focus({ preventScroll: true });
  }

  inUse() {
    const selection = getSelection();
    return this.root.matches(":active") || (!selection.isCollapsed && this.root.querySelector(".body").contains(selection.anchorNode));
  }

  fill(selector, ...children) {
    this.root.querySelector(selector).replaceChildren(...present(children));
  }

  /** A button that sets one part of the query. */
  chip(key, value, ...label) {
    const ariaPressed = String((this.query[key] ?? "") === value);
    const onclick = () => this.ask(key === "only" ? { only: value, offset: 0 } : { [key]: value });
    return el("button", { name: `${key}=${value}`, ariaPressed, onclick }, label);
  }

  group(value, count, ...label) {
    return this.chip("only", value, ...label, " ", el("span.quiet", number(count ?? 0)));
  }

  pager({ time, offset, total }, shown, noun = "") {
    const { limit } = this.query;
    const turn = (text, name, to, disabled) =>
      el("button", { name, title: name, ariaLabel: name, disabled, onclick: () => this.ask({ offset: to }) }, text);
    const [first, last] = [offset === 0, offset + shown >= total];
    this.fill(
      ".pager",
      Number(document.body.dataset.time) - time > STALE && el("span.quiet", `as of ${clock(time, { second: "2-digit" })}`),
      !(first && last) && [
        el("span.quiet", `${noun} ${number(offset + 1)}–${number(offset + shown)} of ${number(total)}`),
        turn("«", "First page", 0, first),
        turn("‹", "Previous page", Math.max(0, offset - limit), first),
        turn("›", "Next page", offset + shown, last),
        turn("»", "Last page", Math.floor((total - 1) / limit) * limit, last),
      ],
    );
  }
}
