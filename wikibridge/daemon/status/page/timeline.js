// Processors against time: the whole cluster in one strip, then node by node.

import { linkTo } from "./address.js";
import { ENDLESS, areas, clock, counted, dated, duration, el, empty, percent, swatch } from "./parts.js";

const KINDS = {
  running: "Running",
  backfilled: "Backfilled",
  priority: "Reserved for a waiting job",
  administrative: "Administrative reservation",
  standing: "Standing reservation",
};
const SPANS = { Auto: 0, "1 h": 3600, "6 h": 21600, "1 day": 86400, "1 week": 604800, "30 days": 2592000 };
const TICKS = [60, 120, 300, 900, 1800, 3600, 7200, 10800, 21600, 43200, 86400, 172800, 604800];
const HINT = "Choose a bar or a node for its details.";

const isJob = ({ kind }) => kind !== "administrative" && kind !== "standing";

export function drawTimeline(data, panel) {
  const { lanes, claims, time, start, span } = data;
  panel.fill(".chips", Object.entries(SPANS).map(([label, seconds]) => panel.chip("span", seconds, label, { start: null })));
  panel.pager(data, lanes.length, "nodes");
  const { only, search } = panel.query;
  if (!lanes.length && !only && !search) return empty("No node has been reported yet.");
  if (!lanes.length) return [legend(panel), empty("No node matches.")];
  // Where there is room, a job of one processor is tall enough to touch.
  const ample = Math.max(44, ...lanes.map((lane) => 8 * lane.procs));
  const height = Math.max(14, Math.min(ample, Math.floor(480 / lanes.length)));
  const across = (moment) => Math.min(Math.max((moment - start) / span, 0), 1);
  const marks = ticks(start, span, panel.root.clientWidth);
  const box = (from, until, top, bottom) => ({
    left: percent(across(from)),
    width: percent(across(until) - across(from)),
    top: `${top * height}px`,
    height: `${(bottom - top) * height}px`,
  });
  const bar = ([key, top, bottom]) => {
    const claim = claims[key];
    const pixels = (bottom - top) * height;
    const label = el("span", pixels >= 11 && [claim.id, claim.user].filter(Boolean).join(" "));
    const node = linkTo(isJob(claim) ? "job" : "reservation", claim.id, claim.manager, label);
    node.className = `bar ${claim.kind} ${pixels < 3 ? "thin" : ""}`;
    node.ariaLabel = node.title = describe(claim, time);
    node.dataset.claim = key;
    Object.assign(node.style, box(claim.start, claim.end, top, bottom));
    return node;
  };
  const caption = el("p.caption.quiet", HINT);
  const point = ({ currentTarget, target }) => {
    const pointed = target.closest("[data-claim]");
    caption.textContent = pointed?.title.replaceAll("\n", " · ") ?? HINT;
    caption.classList.toggle("pinned", Boolean(pointed));
    for (const each of currentTarget.querySelectorAll("[data-claim]")) {
      each.classList.toggle("lit", each.dataset.claim === pointed?.dataset.claim);
    }
  };
  const plot = el(
    "div.plot",
    { style: { height: `${lanes.length * height}px` }, onmouseover: point, onmouseleave: point },
    marks.map(([at]) => el("div.gridline", { style: { left: percent(across(at)) } })),
    lanes.map((lane, row) => !lane.usable && el("div.bar.off", { style: box(0, ENDLESS, row, row + 1), title: `${lane.name} takes no jobs` })),
    data.bars.map(bar),
    clashes(data).map((place) => el("div.bar.clash", { style: box(...place) })),
  );
  plot.addEventListener("focusin", point);
  const name = (lane) =>
    el(`div.${lane.usable ? "" : "bad"}`, { title: `${lane.name} of ${lane.manager}: ${counted(lane.procs, "processor")}` }, linkTo("node", lane.name, lane.manager));
  const chart = el(
    "div.chart",
    el("div"),
    el("div.axis", start === time && el("span", "now"), marks.map(([at, label]) => el("span", { style: { left: percent(across(at)) } }, label))),
    el("div.labels", el("div", "whole"), el("div", "cluster")),
    el("div.plot.profile", { title: `All ${counted(data.procs, "processor")}` }, profile(data)),
    el("div.labels", lanes.map(name)),
    plot,
  );
  chart.style.setProperty("--lane", `${height}px`);
  return [legend(panel), start > time && el("p", `From ${dated(start)}, in ${duration(start - time)}`), chart, caption];
}

/** Where a job's bar lies over that of a reservation which does not admit it. */
function clashes({ bars, claims }) {
  const ofReservations = bars.filter(([key]) => !isJob(claims[key]));
  return bars.flatMap(([key, top, bottom]) => {
    const job = claims[key];
    return ofReservations
      .filter(([other, high, low]) => job.clashes.includes(claims[other].id) && high < bottom && top < low)
      .map(([other, high, low]) => [claims[other].start, Math.min(job.end, claims[other].end), Math.max(top, high), Math.min(bottom, low)]);
  });
}

/** A click on a kind keeps only the nodes that have it, and a second click undoes that. */
function legend(panel) {
  const entry = ([kind, words]) =>
    Object.assign(panel.toggle("only", kind, [swatch(kind), words], { offset: null }), { title: "Show only the nodes that have this" });
  return el("div.legend", Object.entries(KINDS).map(entry), el("span", swatch("clash"), "Clash"), el("span", swatch("off"), "Down or drained"));
}

/** Round local times that leave room for their labels. */
function ticks(start, span, width) {
  const least = (span * 70) / Math.max(width - 80, 200);
  const step = TICKS.find((each) => each >= least) ?? least;
  const zone = -60 * new Date(1000 * start).getTimezoneOffset();
  const marks = [];
  for (let at = Math.ceil((start + zone + least / 2) / step) * step - zone; at < start + span - least / 2; at += step) {
    const midnight = (at + zone) % 86400 === 0;
    marks.push([at, midnight ? clock(at, { weekday: "short", day: "numeric", hour: undefined, minute: undefined }) : clock(at)]);
  }
  return marks;
}

function profile({ profile, procs }) {
  const stairs = (levels) => levels.flatMap((level, at) => [at, at + 1].map((x) => [x / levels.length, level / (procs || 1)]));
  let floor = profile.running.map(() => 0);
  return areas(
    Object.keys(KINDS).map((kind) => {
      const below = stairs(floor).reverse();
      floor = floor.map((level, at) => level + profile[kind][at]);
      return [kind, [...stairs(floor), ...below]];
    }),
  );
}

function describe(claim, now) {
  return [
    [claim.id, claim.name, claim.user && `(${claim.user})`].filter(Boolean).join(" "),
    `${KINDS[claim.kind]}, ${counted(claim.procs, "processor")}`,
    claim.start > now && `From ${dated(claim.start)}, in ${duration(claim.start - now)}`,
    claim.end < ENDLESS ? `Until ${dated(claim.end)}` : "It has no end",
    claim.clashes.length && `It runs into ${claim.clashes.join(", ")}`,
  ].filter(Boolean).join("\n");
}
