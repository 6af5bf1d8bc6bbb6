// The header, the headline figures and the resource managers.

import { Panel, Part } from "./panel.js";
import { areas, badge, clock, counted, duration, el, empty, meter, number, present, table } from "./parts.js";

const TONES = { up: "good", starting: "", resting: "warn", down: "bad" };
const SITE_COLUMNS = [
  ["Site", "", (site) => site.name],
  ["Provider", "", (site) => site.provider],
  ["Score", "figure", (site) => number(site.score)],
  ["Weight", "figure", (site) => number(site.weight)],
  ["Back-off", "", siteBackOff],
  ["Jobs", "figure", (site) => `${number(site.jobs)} of ${number(site.job_limit)}`],
  ["Workers", "figure", (site) => number(site.workers)],
  ["Blocks", "", (site) => `${site.running_blocks} running, ${site.queued_blocks} queued`],
  ["Last problem", "wide", (site) => site.last_problem],
];

const fill = (selector, ...children) => document.querySelector(selector).replaceChildren(...present(children));

/** Its request is the cheapest, so it also tells whether the daemon answers at all. */
export class Overview extends Panel {
  // With the 3 seconds between refreshes, a frozen daemon is noticed within 10.
  patienceMs = 5000;
  managers = new Part("managers");

  constructor() {
    super("overview", drawOverview);
  }

  /** `response` is null if none came. A selection in the body holds none of this back. */
  heard(response, data) {
    if (response) this.lastHeard = Date.now() / 1000;
    const since = this.lastHeard ? ` What you see is from ${clock(this.lastHeard, { second: "2-digit" })}.` : "";
    for (const notice of document.querySelectorAll(".offline")) {
      if (!response && notice.hidden) notice.textContent = `The daemon does not answer.${since}`;
      notice.hidden = Boolean(response);
    }
    if (!response?.ok) return fill("#verdict", response ? badge("warn", "Unavailable") : badge("bad", "No answer"));
    drawHeader(data);
    this.managers.redraw(() => (data.managers.length ? data.managers.map((each) => manager(each, data.time)) : empty("None is configured.")), true);
  }
}

function drawHeader(data) {
  const { time } = data;
  document.body.dataset.time = time;
  document.title = data.name ? `${data.name} · wikibridge` : "wikibridge";
  fill("h1", data.name || "wikibridge");
  fill("#verdict", !data.well ? badge("bad", "Needs attention") : data.paused ? badge("warn", "Paused") : badge("good", "Healthy"));
  fill("#about", `wikibridge ${data.version} · up ${duration(time - data.since)} · ${clock(time, { second: "2-digit" })}`);
}

function drawOverview(data) {
  const { usage, managers } = data;
  const share = usage.procs ? usage.active_procs / usage.procs : 0;
  const figure = (title, value, note) => [el("div.quiet", title), el("b", value), el("div.quiet", note)];
  const used = `${number(usage.active_procs)} of ${counted(usage.procs, "processor")}`;
  const up = managers.filter((each) => each.state === "up").length;
  return [
    usage.warnings.map((text) => el("p.warning", text)),
    el(
      "div.tiles",
      el("div.tile", el("div", figure("Utilisation", `${Math.round(100 * share)}%`, used)), history(data, share)),
      usage.gpus > 0 && el("div.tile", figure("GPUs in use", `${Math.round((100 * usage.active_gpus) / usage.gpus)}%`, `${number(usage.active_gpus)} of ${counted(usage.gpus, "GPU")}`)),
      el("div.tile", figure("Running", number(data.running), `on ${number(usage.active_nodes)} of ${counted(usage.nodes, "node")} up`)),
      el("div.tile", figure("Waiting", number(data.waiting), data.waiting === 1 ? "job" : "jobs")),
      el("div.tile", figure("Managers up", `${up} of ${managers.length}`, managers.map((each) => each.name).join(", "))),
    ),
  ];
}

function history({ history, time }, share) {
  if (history.length < 2) return meter(share);
  const span = time - history[0][0];
  const line = history.map(([at, used]) => [1 - (time - at) / span, used]);
  return el("div", areas([["", [[0, 0], ...line, [1, share], [1, 0]]]]), el("small.quiet", `last ${duration(span)}`));
}

function siteBackOff(site) {
  if (site.backoff_left_s > 0) return badge("warn", `${number(site.backoff_left_s)} s of ${number(site.backoff_s)} s left`);
  return site.backoff_s ? `${number(site.backoff_s)} s after each use` : "none";
}

function manager(health, now) {
  const details = { ...health.details };
  const sites = health.type === "PILOT" && details.sites;
  if (sites) delete details.sites;
  const took = (seconds) => `${number(Math.round(1e4 * seconds) / 10)} ms`;
  const facts = [
    ["Last report", health.last_report ? `${duration(now - health.last_report)} ago` : "never"],
    ["Polls", `${number(health.polls)}, ${number(health.failed_polls)} failed`],
    ["Starts", `${number(health.starts)}, ${number(health.failed_starts)} failed`],
    ["Last poll", took(health.poll_seconds)],
    ["Last cycle", took(health.pass_seconds)],
    ["Score", number(health.score)],
    ["Back-off", health.rests_until ? `${duration(health.rests_until - now)} left` : ""],
    ...Object.entries(details).map(([name, value]) => [name.replaceAll("_", " "), words(value)]),
  ];
  return el(
    "div.manager",
    el("h3", health.name, el("span.quiet", health.type), badge(TONES[health.state], health.state.replace("resting", "back-off"))),
    health.problem && el("p.warning", health.problem),
    el("dl", facts.filter(([, text]) => text).map(([name, text]) => el("div", el("dt", name), el("dd", text)))),
    sites && table(SITE_COLUMNS, sites),
  );
}

function words(value) {
  if (Array.isArray(value)) return value.map(words).join("; ");
  if (value?.constructor === Object) return Object.entries(value).map(([name, each]) => `${name}: ${words(each)}`).join(", ");
  return String(value ?? "");
}
