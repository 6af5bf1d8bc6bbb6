// One job, node or reservation, in a dialog over the page.

import { closeDetails, linksTo } from "./address.js";
import { Panel } from "./panel.js";
import { el, number } from "./parts.js";

const KINDS = ["job", "node", "reservation"];
// The text names them all.
const MOST_LINKS = 1000;

export class Details extends Panel {
  constructor() {
    super("details", draw, { job: "", node: "", reservation: "", manager: "", verbose: false }, "");
    // The browser closes it on Escape, and a click on the backdrop lands on the dialog itself.
    this.root.onclose = () => this.root.open || closeDetails();
    // So does the end of a drag that selects text.
    this.root.onpointerdown = ({ target }) => (this.pressed = target);
    this.root.onclick = ({ target }) => ((target === this.root && this.pressed === target) || target.name === "close") && closeDetails();
  }

  async load() {
    const kind = KINDS.find((each) => this.query[each]);
    const subject = kind && `${kind} ${this.query[kind]}`;
    if (subject !== this.subject) this.show(subject);
    if (subject) await super.load();
  }

  show(subject) {
    this.request?.abort();
    Object.assign(this, { subject, request: null, drawn: null });
    this.notice("");
    this.fill("h2", subject);
    this.fill(".body");
    if (subject && !this.root.open) {
      const panel = document.activeElement.closest("section");
      this.opener = panel && Panel.focusIn(panel);
      this.root.showModal();
    } else if (subject) {
      this.root.querySelector("button").focus();
    } else {
      this.root.close();
      // The link that opened it may have been redrawn since.
      this.opener?.();
    }
  }
}

function draw({ manager, lines, links, gist, waits, zone }, panel) {
  const row = ([title, kind, names]) => {
    const more = names.length > MOST_LINKS && ` and ${number(names.length - MOST_LINKS)} more`;
    return names.length > 0 && el("p.scroll", el("span.quiet", `${title} `), linksTo(kind, names.slice(0, MOST_LINKS), manager), more);
  };
  return [
    gist && el("p.reason", el("b", gist)),
    links.map(row),
    el("pre", lines.join("\n")),
    el("div.head", waits && panel.toggle("verbose", true, "Check each node"), el("small.quiet", `These times are in the scheduler's zone, ${zone}.`)),
  ];
}
