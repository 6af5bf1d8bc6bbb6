// Processors against time: the whole cluster in one strip, then node by node.

import { areas, clock, counted, duration, el, empty, percent, swatch } from "./parts.js";

const KINDS = {
  running: "Running",
  backfilled: "Backfilled",
  priority: "Reserved for a waiting job",
  administrative: "Administrative reservation",
  standing: "Standing reservation",
};
const SPANS = { Auto: 0, "1 h": 3600, "6 h": 21600, "1 day": 86400, "1 week": 604800 };
const TICKS = [60, 120, 300, 900, 1800, 3600, 7200, 10800, 21600, 43200, 86400, 172800, 604800];
const ENDLESS = 2 ** 37;

export function drawTimeline(data, panel) {
  const { lanes, claims, time, span } = data;
  panel.fill(".chips", Object.entries(SPANS).map(([label, seconds]) => panel.chip("span", seconds, label)));
  panel.pager(data, lanes.length, "nodes");
  const { only, search } = panel.query;
  if (!lanes.length && !only && !search) return empty("No node has been reported yet.");
  if (!lanes.length) return [legend(panel), empty("No node matches.")];
  const height = Math.max(14, Math.min(44, Math.floor(360 / lanes.length)));
  const across = (moment) => Math.min(Math.max((moment - time) / span, 0), 1);
  const marks = ticks(time, span, panel.root.clientWidth);
  const box = (left, right, top, bottom) => ({
    left: percent(left),
    width: percent(right - left),
    top: `${top * height}px`,
    height: `${(bottom - top) * height}px`,
  });
  const bar = ([key, top, bottom]) => {
    const claim = claims[key];
    const pixels = (bottom - top) * height;
    const style = box(across(claim.start), across(claim.end), top, bottom);
    const label = pixels >= 11 && [claim.id, claim.user].filter(Boolean).join(" ");
    const node = el(`div.bar.${claim.kind}.${pixels < 3 ? "thin" : ""}`, { style, title: describe(claim, time) }, label);
    node.dataset.claim = key;
    return node;
  };
  const plot = el(
    "div.plot",
    { style: { height: `${lanes.length * height}px` }, onmouseover: highlight, onmouseleave: highlight },
    marks.map(([at]) => el("div.gridline", { style: { left: percent(across(at)) } })),
    lanes.map((lane, row) => !lane.usable && el("div.bar.off", { style: box(0, 1, row, row + 1), title: `${lane.name} takes no jobs` })),
    data.bars.map(bar),
  );
  const name = (lane) => el(`div.${lane.usable ? "" : "bad"}`, { title: `${lane.name} of ${lane.manager}: ${counted(lane.procs, "processor")}` }, lane.name);
  const chart = el(
    "div.chart",
    el("div"),
    el("div.axis", el("span", "now"), marks.map(([at, label]) => el("span", { style: { left: percent(across(at)) } }, label))),
    el("div.labels", el("div", "whole"), el("div", "cluster")),
    el("div.plot.profile", { title: `All ${counted(data.procs, "processor")}` }, profile(data)),
    el("div.labels", lanes.map(name)),
    plot,
  );
  chart.style.setProperty("--lane", `${height}px`);
  return [legend(panel), chart];
}

/** A click on a kind keeps only the nodes that have it, and a second click undoes that. */
function legend(panel) {
  const entry = ([kind, words]) => {
    const button = panel.chip("only", kind, swatch(kind), words);
    button.title = "Show only the nodes that have this";
    if (panel.query.only === kind) button.onclick = () => panel.ask({ only: "", offset: 0 });
    return button;
  };
  return el("div.legend", Object.entries(KINDS).map(entry), el("span", swatch("off"), "Down or drained"));
}

/** Round local times that leave room for their labels. */
function ticks(now, span, width) {
  const least = (span * 90) / Math.max(width - 80, 200);
  const step = TICKS.find((each) => each >= least) ?? least;
  const zone = -60 * new Date(1000 * now).getTimezoneOffset();
  const marks = [];
  for (let at = Math.ceil((now + zone + least / 2) / step) * step - zone; at < now + span - least / 2; at += step) {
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
  const when = (time) => clock(time, { weekday: "short", day: "numeric", month: "short" });
  return [
    [claim.id, claim.name, claim.user && `(${claim.user})`].filter(Boolean).join(" "),
    `${KINDS[claim.kind]}, ${counted(claim.procs, "processor")}`,
    claim.start > now && `From ${when(claim.start)}, in ${duration(claim.start - now)}`,
    claim.end < ENDLESS ? `Until ${when(claim.end)}` : "It has no end",
  ].filter(Boolean).join("\n");
}

function highlight({ currentTarget, target }) {
  for (const bar of currentTarget.querySelectorAll("[data-claim]")) {
    bar.classList.toggle("lit", bar.dataset.claim === target.dataset.claim);
  }
}
