// The queue, the nodes, reservations and fairshare.

import { link, linkTo, linksTo } from "./address.js";
import { ENDLESS, badge, counted, dated, duration, el, empty, meter, number, swatch, table } from "./parts.js";

const RULE = "rule:";
const NODE_STATES = ["Busy", "Running", "Idle", "Back-off", "Draining", "Drained", "Unknown", "Down"];
const CREDENTIALS = { user: "Users", group: "Groups", account: "Accounts", class: "Classes", qos: "QOS" };

const sum = (counts) => counts.reduce((total, count) => total + count, 0);
const several = (rows, key) => new Set(rows.map((row) => row[key])).size > 1;

/** Links to the first few of `count` names, and then one to the details that have the rest. */
function some(kind, names, count, manager, owner) {
  return [linksTo(kind, names, manager), count > names.length && [" and ", linkTo(...owner, manager, `${number(count - names.length)} more`)]];
}

function rowsOr(columns, data, panel, nothing) {
  panel.pager(data, data.rows.length);
  if (data.rows.length) return table(columns.filter(Boolean), data.rows);
  return empty(panel.query.search.trim() ? "Nothing here matches the search." : nothing);
}

export function drawJobs(data, panel) {
  const { groups, rows, time } = data;
  const { only, search } = panel.query;
  panel.fill(
    ".chips",
    panel.group("waiting", groups, "Waiting"),
    panel.group("blocked", groups, "Blocked"),
    panel.group("active", groups, "Running"),
    panel.group("", groups, "All"),
  );
  const rules = Object.keys(groups).filter((name) => name.startsWith(RULE)).sort((a, b) => groups[b] - groups[a]);
  const columns = [
    ["Job", "", (job) => linkTo("job", job.id, job.manager)],
    several(rows, "manager") && ["Manager", "minor", (job) => job.manager],
    rows.some((job) => job.name) && ["Name", "", (job) => job.name],
    ["User", "", (job) => job.user],
    ["State", "", jobState],
    ["Procs", "figure", (job) => number(job.procs)],
    rows.some((job) => job.gpus) && ["GPUs", "figure", (job) => job.gpus ? number(job.gpus) : ""],
    ["Limit", "figure", (job) => duration(job.wclimit)],
    ["Waited", "figure.minor", (job) => job.queue_time ? duration((job.start_time || time) - job.queue_time) : ""],
    rows.some((job) => job.limit_start) && [rows.some((job) => job.likely) ? "Likely start" : "Start on limits", "figure.start", (job) => expectedStart(job, time)],
    only !== "active" && ["Priority", "figure.minor", (job) => job.priority === null ? "" : number(job.priority)],
    [{ active: "Progress", "": "Progress, or why it waits" }[only] ?? "Why it waits", "wide", (job) => job.reason ? el("span.reason", job.reason) : progress(job, time)],
  ];
  const nothing = { waiting: "No job is waiting.", active: "No job is running.", blocked: "No job is blocked." };
  return [
    only !== "active" && rules.length > 0 &&
      el("div.chips.rules", el("span.quiet", "Kept waiting by"), rules.map((name) => panel.group(name, groups, name.slice(RULE.length)))),
    rowsOr(columns, data, panel, nothing[only] ?? "There are no such jobs."),
    lookUp(search.trim(), data),
  ];
}

/** The table is a moment old and has no finished jobs, and a number may be part of other ids. */
function lookUp(word, { groups, rows }) {
  const missing = !groups[""] || (/^\d/.test(word) && !rows.some((job) => `${job.id}.`.startsWith(`${word}.`)));
  return missing && /^\S+$/.test(word) && el("p.empty", linkTo("job", word, null, `Look up job ${word}, even if it has ended`));
}

function jobState(job) {
  if (job.section === "active") {
    if (job.state !== "Running") return badge("warn", job.state);
    return [swatch(job.backfilled ? "backfilled" : "running"), job.backfilled ? "Backfilled" : "Running"];
  }
  if (job.never) return badge("bad", "Cannot run");
  if (job.section === "blocked") return badge("warn", job.state === "Idle" ? "Blocked" : job.state);
  return job.reserved_start ? [swatch("priority"), "Reserved"] : job.state;
}

/** The likely start above its range or, with too little history, the start on limits. */
function expectedStart({ likely, limit_start, limit_basis, likely_basis }, now) {
  if (!limit_start) return "";
  // Seconds would claim more than a forecast knows.
  const wait = (moment) => duration(moment - now > 90 ? 60 * Math.round((moment - now) / 60) : moment - now);
  const title = [`On limits: in ${wait(limit_start)} (${limit_basis})`, likely_basis && `Likely start: ${likely_basis}`].filter(Boolean).join("\n");
  if (!likely) return el("span", { title }, limit_start > now ? `in ${wait(limit_start)}` : "now");
  const range = `${likely.rough ? "roughly " : ""}${wait(likely.low)} to ${wait(likely.high)}`;
  return el("span", { title }, `in ${wait(likely.start)}`, likely.low < likely.high && el("small.quiet", ` ${range}`));
}

function progress(job, now) {
  if (!job.start_time) return "";
  const left = job.end_time - now;
  const { id, manager, nodes = [] } = job;
  const where = nodes.length > 0 && [" on ", linksTo("node", nodes.slice(0, 4), manager), nodes.length > 4 && [" and ", linkTo("job", id, manager, "more")]];
  return [meter(1 - left / job.wclimit), left < 0 ? `${duration(-left)} over` : `${duration(left)} left`, el("span.quiet", where)];
}

export function drawNodes(data, panel) {
  const { groups, rows, cells, time } = data;
  const states = NODE_STATES.filter((state) => groups[state] || state === panel.query.only);
  panel.fill(
    ".chips",
    panel.group("", groups, "All"),
    states.map((state) => panel.group(state, groups, swatch(state), state)),
  );
  const used = (part, whole) => [meter(part / whole), `${part} of ${whole}`];
  const gigabytes = (megabytes) => number(Math.round(megabytes / 102.4) / 10);
  const columns = [
    ["Node", "", (node) => linkTo("node", node.name, node.manager)],
    several(rows, "manager") && ["Manager", "minor", (node) => node.manager],
    ["State", "", (node) => [swatch(node.state), node.state]],
    ["Processors", "titled", (node) => used(node.used_procs, node.procs)],
    rows.some((node) => node.gpus) && ["GPUs", "titled", (node) => node.gpus > 0 && used(node.used_gpus, node.gpus)],
    ["Memory", "figure.minor", (node) => node.memory ? `${gigabytes(node.used_memory)} of ${gigabytes(node.memory)} GB` : ""],
    ["Load", "figure.minor", (node) => number(node.load)],
    rows.some((node) => node.partition !== "DEFAULT") && ["Partition", "minor", (node) => node.partition],
    rows.some((node) => node.features) && ["Features", "minor", (node) => node.features],
    ["Jobs and notes", "wide", (node) => nodeNotes(node, time)],
  ];
  return [cells.length > 0 && nodeMap(cells, panel), rowsOr(columns, data, panel, cells.length ? "No node is in that state." : "No node has been reported yet.")];
}

function nodeNotes(node, now) {
  const backOff = node.rests_until && `gets no jobs for ${duration(node.rests_until - now)} after failed starts`;
  const jobs = node.job_count && some("job", node.jobs, node.job_count, node.manager, ["node", node.name]);
  return [jobs, backOff, node.note].filter(Boolean).map((part, place) => [place > 0 && " · ", part]);
}

/** A click on a square turns the table to its nodes. */
function nodeMap(cells, panel) {
  const size = sum(Object.values(cells[0].states));
  const square = ({ first, last, states }, place) => {
    const found = NODE_STATES.filter((state) => states[state]);
    const title = size === 1 ? `${first}: ${found[0]}` : `${first} to ${last}: ${found.map((state) => `${states[state]} ${state}`).join(", ")}`;
    const onclick = () => panel.ask({ only: null, search: null, offset: place * size });
    return el("button", { title, onclick, tabIndex: -1 }, found.map((state) => el(`i.${state}`, { style: { flex: states[state] } })));
  };
  return el("div.map", cells.map(square), size > 1 && el("small.quiet", `${counted(size, "node")} a square`));
}

export function drawReservations(data, panel) {
  const { groups, rows, time } = data;
  panel.fill(".chips", panel.group("", groups, "All"), (groups.clash || panel.query.only === "clash") && panel.group("clash", groups, "Clashing"));
  const clashes = ({ id, manager, clashes, clash_count }) =>
    clash_count > 0 && [badge("bad", "Clash"), " with ", some("job", clashes, clash_count, manager, ["reservation", id]), ". "];
  const columns = [
    ["Reservation", "", (each) => [swatch(each.kind), linkTo("reservation", each.id, each.manager)]],
    several(rows, "manager") && ["Manager", "minor", (each) => each.manager],
    ["From", "titled", (each) => (each.start > time ? dated(each.start) : "now")],
    ["Until", "titled", (each) => (each.end < ENDLESS ? dated(each.end) : "no end")],
    ["Nodes", "figure", (each) => number(each.nodes)],
    ["Procs", "figure", (each) => number(each.procs)],
    ["Admits", "minor", (each) => each.access.join(" ") || "nobody"],
    ["", "wide", (each) => [clashes(each), inTimeline(each, time)]],
  ];
  return rowsOr(columns, data, panel, panel.query.only === "clash" ? "No reservation clashes with a job." : "There are no reservations. setres and SRCFG make them.");
}

/** A link that turns the timeline to a reservation's nodes, with as long again on either side. */
function inTimeline({ id, start, end }, now) {
  const from = Math.max(start, now);
  const margin = Math.min(Math.max(end - from, 600), 30 * 86400);
  const view = { search: id, only: null, offset: null, start: from - margin > now ? from - margin : null, span: 3 * margin };
  const changes = Object.fromEntries(Object.entries(view).map(([key, value]) => [`timeline.${key}`, value]));
  return link(changes, "Show in the timeline", () => document.getElementById("timeline").scrollIntoView());
}

export function drawFairshare(data, panel) {
  const { groups, rows } = data;
  const kinds = Object.keys(CREDENTIALS).filter((kind) => groups[kind]);
  const chips = [...kinds.map((kind) => [kind, CREDENTIALS[kind]]), ["over", "Over target"], ["", "All"]];
  panel.fill(".chips", data.policy !== "NONE" && chips.map(([group, label]) => panel.group(group, groups, label)));
  // A target that ends in ^ is an amount of usage, and has no place on a scale of percentages.
  const target = (share) => (share.target.endsWith("^") ? 0 : parseFloat(share.target) || 0);
  const scale = Math.max(1, ...rows.map((share) => Math.max(share.percent, target(share))));
  const columns = [
    ["Name", "name", (share) => [share.name, share.excess > 0 && [" ", badge("warn", "Over target")]]],
    !CREDENTIALS[panel.query.only] && ["Kind", "", (share) => share.kind],
    ["Usage", "figure", (share) => `${share.percent.toFixed(1)}%`],
    ["Target", "figure", targetWords],
    ["", "wide", (share) => el(`div.${share.excess ? "warn" : ""}`, meter(share.percent / scale, target(share) / scale))],
  ];
  const nothing = panel.query.only === "over" ? "Nobody is over target." : "No usage has been recorded yet.";
  return rowsOr(columns, data, panel, data.policy === "NONE" ? "Fairshare is off. FSPOLICY turns it on." : nothing);
}

function targetWords({ target }) {
  if (!target) return "";
  const amount = number(parseFloat(target));
  const words = { "+": `at least ${amount}%`, "-": `at most ${amount}%`, "%": `cap ${amount}%`, "^": `cap ${amount}` };
  return words[target.at(-1)] ?? `${amount}%`;
}
