// Loads each panel, and again every few seconds while the page is in view.

import { latestPart } from "./address.js";
import { Details } from "./details.js";
import { Overview } from "./overview.js";
import { Panel } from "./panel.js";
import { drawFairshare, drawJobs, drawNodes, drawReservations } from "./tables.js";
import { drawTimeline } from "./timeline.js";

const REFRESH_MS = 3000;
const TABLE = { only: "", search: "", offset: 0, limit: 10 };

const panels = [
  new Overview(),
  new Panel("timeline", drawTimeline, { ...TABLE, span: 0, start: 0, limit: 32 }),
  new Panel("jobs", drawJobs, { ...TABLE, only: "waiting", limit: 15 }),
  new Panel("nodes", drawNodes, TABLE),
  new Panel("reservations", drawReservations, TABLE),
  new Panel("fairshare", drawFairshare, { ...TABLE, only: "user" }),
  new Details(),
];

async function keepCurrent(panel, first = false) {
  try {
    if (first) await panel.follow();
    else if (document.getElementById("live").checked && !document.hidden && !panel.request) await panel.load();
  } finally {
    setTimeout(keepCurrent, REFRESH_MS, panel);
  }
}

addEventListener("popstate", () => panels.forEach((panel) => panel.follow()));
await Promise.all(panels.map((panel) => keepCurrent(panel, true)));
// The browser cannot return to a place in a page that was still empty.
if (scrollY === 0) latestPart()?.scrollIntoView();
