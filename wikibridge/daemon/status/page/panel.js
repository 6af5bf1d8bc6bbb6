// The parts of the page. A panel asks the daemon for its own data, with a query taken from the address.

import { go, parameter } from "./address.js";
import { clock, el, empty, number, present } from "./parts.js";

// Seconds behind the overview from which a panel says how old it is.
const STALE = 15;

const complaint = (status, error) =>
  empty(status === 400 ? [`The address is faulty: ${error}. `, el("a", { href: "." }, "Start afresh")] : error);

/** A part of the page whose body is drawn again and again under its reader's hands. */
export class Part {
  constructor(name) {
    this.root = document.getElementById(name);
  }

  /** Keeps the focus and the scrolling. If `gentle`, it spoils neither a selection nor a click. */
  redraw(draw, gentle) {
    const selection = getSelection();
    const selected = gentle && !selection.isCollapsed && this.root.querySelector(".body").contains(selection.anchorNode);
    this.notice(selected ? "Not refreshed while text is selected." : "");
    if (selected || (gentle && this.root.matches(":active"))) return;
    const refocus = Part.focusIn(this.root);
    const scrolling = () => [...this.root.querySelectorAll(".scroll")];
    const places = scrolling().map((each) => [each.scrollLeft, each.scrollTop]);
    this.fill(".body", draw());
    scrolling().forEach((each, place) => each.scrollTo(...(places[place] ?? [0, 0])));
    refocus?.();
  }

  notice(text) {
    const notice = this.root.querySelector(".notice");
    if (notice.textContent !== text) notice.textContent = text;
  }

  /** Returns what gives the focus back to the same link or button after a redraw. */
  static focusIn(root) {
    const focused = document.activeElement;
    if (!root.contains(focused) || !focused.name) return null;
    const alike = () => [...root.querySelectorAll(`[name="${CSS.escape(focused.name)}"]`)];
    const place = alike().indexOf(focused);
    return () => {
      const same = alike()[place] ?? alike()[0];
      // The button that has turned to the last page is disabled there.
      (same?.disabled ? same.parentNode.querySelector("button:enabled") : same)?.focus({ preventScroll: true });
    };
  }

  fill(selector, ...children) {
    this.root.querySelector(selector).replaceChildren(...present(children));
  }
}

export class Panel extends Part {
  patienceMs = 30000;

  /** `draw(data, panel)` returns the content of its body. `usual` is its query by default. */
  constructor(name, draw, usual = {}, prefix = `${name}.`) {
    super(name);
    Object.assign(this, { name, draw, usual, prefix, box: this.root.querySelector("input") });
    this.box?.addEventListener("input", () => {
      clearTimeout(this.typing);
      this.typing = setTimeout(() => this.ask({ search: this.box.value || null, only: null, offset: null }, name), 200);
    });
  }

  /** Takes its query from the address, and loads what that asks for if it is new. */
  follow() {
    const query = Object.fromEntries(Object.entries(this.usual).map(([key, value]) => [key, parameter(this.prefix + key) ?? String(value)]));
    // A search covers every group until the reader picks one.
    if (query.search) query.only = parameter(`${this.prefix}only`) ?? "";
    if (JSON.stringify(query) === JSON.stringify(this.query)) return;
    if (this.box && query.search !== this.query?.search) {
      clearTimeout(this.typing);
      this.box.value = query.search;
    }
    this.query = query;
    return this.load();
  }

  ask(changes, gesture) {
    go(Object.fromEntries(Object.entries(changes).map(([key, value]) => [this.prefix + key, value])), gesture);
  }

  /** Gives up any earlier request, since a browser has only a few connections to the daemon. */
  async load() {
    this.request?.abort();
    const request = (this.request = new AbortController());
    const timer = setTimeout(() => request.abort(), this.patienceMs);
    const address = `api/${this.name}?${new URLSearchParams(this.query)}`;
    // What the reader has asked for is drawn even over a selection.
    const again = address === this.drawn;
    let response, data;
    if (!again) this.root.ariaBusy = true;
    try {
      response = await fetch(address, { signal: request.signal });
      data = await response.json();
    } catch {
      response = null;
    }
    clearTimeout(timer);
    if (request !== this.request) return;
    this.request = this.root.ariaBusy = null;
    this.heard?.(response, data);
    if (!response) return this.notice("This part could not be refreshed.");
    this.redraw(() => (response.ok ? this.draw(data, this) : complaint(response.status, data.error)), again);
    this.drawn = address;
  }

  /** A button that sets one part of the query, and makes the other `changes`. */
  chip(key, value, label, changes = {}) {
    const ariaPressed = String(this.query[key] === String(value));
    const onclick = () => this.ask({ [key]: value, ...changes });
    return el("button", { name: `${key}=${value}`, ariaPressed, onclick }, label);
  }

  /** A chip that a second click undoes. */
  toggle(key, value, label, changes = {}) {
    return this.chip(key, value, label, this.query[key] === String(value) ? { ...changes, [key]: null } : changes);
  }

  group(value, groups, ...label) {
    return this.chip("only", value, [...label, " ", el("span.quiet", number(groups[value] ?? 0))], { offset: null });
  }

  pager({ time, offset, total }, shown, noun = "") {
    const limit = Number(this.query.limit);
    const turn = (text, name, to, disabled) =>
      el("button", { name, title: name, ariaLabel: name, disabled, onclick: () => this.ask({ offset: to || null }) }, text);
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
