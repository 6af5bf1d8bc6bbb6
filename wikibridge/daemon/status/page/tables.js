// The queue, the nodes and fairshare.

import { badge, counted, duration, el, empty, meter, number, swatch, table } from "./parts.js";

const RULE = "rule:";
const NODE_STATES = ["Busy", "Running", "Idle", "Resting", "Draining", "Drained", "Unknown", "Down"];
const CREDENTIALS = { user: "Users", group: "Groups", account: "Accounts", class: "Classes", qos: "QOS" };

const sum = (counts) => counts.reduce((total, count) => total + count, 0);
const some = (names, count) => names.join(", ") + (count > names.length ? ", …" : "");
const several = (rows, key) => new Set(rows.map((row) => row[key])).size > 1;

function rowsOr(columns, data, panel, nothing) {
  panel.pager(data, data.rows.length);
  if (data.rows.length) return table(columns.filter(Boolean), data.rows);
  return empty(panel.query.search?.trim() ? "Nothing here matches the search." : nothing);
}

export function drawJobs(data, panel) {
  const { groups, rows, time } = data;
  const { only } = panel.query;
  panel.fill(
    ".chips",
    panel.group("waiting", groups.waiting, "Waiting"),
    panel.group("blocked", groups.blocked, "Blocked"),
    panel.group("active", groups.active, "Running"),
    panel.group("", (groups.waiting ?? 0) + (groups.active ?? 0), "All"),
  );
  const rules = Object.keys(groups).filter((name) => name.startsWith(RULE)).sort((a, b) => groups[b] - groups[a]);
  const columns = [
    ["Job", "", (job) => job.id],
    several(rows, "manager") && ["Manager", "minor", (job) => job.manager],
    rows.some((job) => job.name) && ["Name", "", (job) => job.name],
    ["User", "", (job) => job.user],
    ["State", "", jobState],
    ["Procs", "figure", (job) => number(job.procs)],
    ["Limit", "figure", (job) => duration(job.wclimit)],
    ["Waited", "figure.minor", (job) => job.queue_time ? duration((job.start_time || time) - job.queue_time) : ""],
    rows.some((job) => job.limit_start) && [rows.some((job) => job.likely) ? "Likely start" : "Start on limits", "figure", (job) => expectedStart(job, time)],
    only !== "active" && ["Priority", "figure.minor", (job) => job.priority === null ? "" : number(job.priority)],
    [only === "active" ? "Progress" : "Why it waits", "wide", (job) => job.reason ? el("span.reason", job.reason) : progress(job, time)],
  ];
  const nothing = { waiting: "No job is waiting.", active: "No job is running.", blocked: "No job is blocked." };
  return [
    only !== "active" && rules.length > 0 &&
      el("div.chips.rules", el("span.quiet", "Kept waiting by"), rules.map((name) => panel.group(name, groups[name], name.slice(RULE.length)))),
    rowsOr(columns, data, panel, nothing[only] ?? "There are no such jobs."),
  ];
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
  const wait = (moment) => duration(Math.max(moment - now, 0));
  const title = [`On limits: in ${wait(limit_start)} (${limit_basis})`, likely_basis && `Likely start: ${likely_basis}`].filter(Boolean).join("\n");
  if (!likely) return el("span", { title }, limit_start > now ? `in ${wait(limit_start)}` : "now");
  const range = `${likely.rough ? "roughly " : ""}${wait(likely.low)} to ${wait(likely.high)}`;
  return el("span", { title }, `in ${wait(likely.start)}`, likely.low < likely.high && [el("br"), el("small.quiet", range)]);
}

function progress(job, now) {
  if (!job.start_time) return "";
  const left = job.end_time - now;
  const where = job.nodes?.length ? ` on ${some(job.nodes.slice(0, 4), job.nodes.length)}` : "";
  return [meter(1 - left / job.wclimit), left < 0 ? `${duration(-left)} over` : `${duration(left)} left`, el("span.quiet", where)];
}

export function drawNodes(data, panel) {
  const { groups, rows, cells, time } = data;
  const states = NODE_STATES.filter((state) => groups[state] || state === panel.query.only);
  panel.fill(
    ".chips",
    panel.group("", sum(Object.values(groups)), "All"),
    states.map((state) => panel.group(state, groups[state], swatch(state), state)),
  );
  const gigabytes = (megabytes) => number(Math.round(megabytes / 102.4) / 10);
  const columns = [
    ["Node", "", (node) => node.name],
    several(rows, "manager") && ["Manager", "minor", (node) => node.manager],
    ["State", "", (node) => [swatch(node.state), node.state]],
    ["Processors", "", (node) => [meter(node.used_procs / node.procs), `${node.used_procs} of ${node.procs}`]],
    ["Memory", "figure.minor", (node) => node.memory ? `${gigabytes(node.used_memory)} of ${gigabytes(node.memory)} GB` : ""],
    ["Load", "figure.minor", (node) => number(node.load)],
    rows.some((node) => node.partition !== "DEFAULT") && ["Partition", "minor", (node) => node.partition],
    rows.some((node) => node.features) && ["Features", "minor", (node) => node.features],
    ["Jobs and notes", "wide", (node) => nodeNotes(node, time)],
  ];
  return [cells.length > 0 && nodeMap(cells, panel), rowsOr(columns, data, panel, cells.length ? "No node is in that state." : "No node has been reported yet.")];
}

function nodeNotes(node, now) {
  const rest = node.rests_until && `rests for ${duration(node.rests_until - now)} after failed starts`;
  return [some(node.jobs, node.job_count), rest, node.note].filter(Boolean).join(" · ");
}

/** A click on a square turns the table to its nodes. */
function nodeMap(cells, panel) {
  const size = sum(Object.values(cells[0].states));
  const square = ({ first, last, states }, place) => {
    const found = NODE_STATES.filter((state) => states[state]);
    const title = size === 1 ? `${first}: ${found}` : `${first} to ${last}: ${found.map((state) => `${states[state]} ${state}`).join(", ")}`;
    const onclick = () => {
      panel.root.querySelector("input").value = "";
      panel.ask({ only: "", search: "", offset: place * size });
    };
    return el("button", { title, onclick, tabIndex: -1 }, found.map((state) => el(`i.${state}`, { style: { flex: states[state] } })));
  };
  return el("div.map", cells.map(square), size > 1 && el("small.quiet", `${counted(size, "node")} a square`));
}

export function drawFairshare(data, panel) {
  const { groups, rows } = data;
  const kinds = Object.keys(CREDENTIALS).filter((kind) => groups[kind]);
  panel.fill(".chips", kinds.map((kind) => panel.group(kind, groups[kind], CREDENTIALS[kind])));
  // A target that ends in ^ is an amount of usage, and has no place on a scale of percentages.
  const target = (share) => (share.target.endsWith("^") ? 0 : parseFloat(share.target) || 0);
  const scale = Math.max(1, ...rows.map((share) => Math.max(share.percent, target(share))));
  const columns = [
    ["Name", "", (share) => share.name],
    ["Usage", "figure", (share) => `${share.percent.toFixed(1)}%`],
    ["Target", "figure", targetWords],
    ["", "wide", (share) => meter(share.percent / scale, target(share) / scale)],
  ];
  return rowsOr(columns, data, panel, data.policy === "NONE" ? "Fairshare is off. FSPOLICY turns it on." : "No usage has been recorded yet.");
}

function targetWords({ target }) {
  if (!target) return "";
  const amount = number(parseFloat(target));
  const words = { "+": `at least ${amount}%`, "-": `at most ${amount}%`, "%": `cap ${amount}%`, "^": `cap ${amount}` };
  return words[target.at(-1)] ?? `${amount}%`;
}
