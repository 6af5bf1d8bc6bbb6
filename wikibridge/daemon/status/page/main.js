// Loads each panel, and again every few seconds while the page is in view.

import { drawOverview } from "./overview.js";
import { Panel } from "./panel.js";
import { drawFairshare, drawJobs, drawNodes } from "./tables.js";
import { drawTimeline } from "./timeline.js";

const REFRESH_MS = 3000;

const panels = [
  new Panel("overview", drawOverview),
  new Panel("timeline", drawTimeline, { span: 0, limit: 32 }),
  new Panel("jobs", drawJobs, { only: "waiting", limit: 15 }),
  new Panel("nodes", drawNodes, { limit: 10 }),
  new Panel("fairshare", drawFairshare, { only: "user", limit: 10 }),
];

async function keepCurrent(panel, first = false) {
  try {
    if (first || (document.getElementById("live").checked && !document.hidden)) await panel.load();
  } finally {
    setTimeout(keepCurrent, REFRESH_MS, panel);
  }
}

for (const panel of panels) keepCurrent(panel, true);
