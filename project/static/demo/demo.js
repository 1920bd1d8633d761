"use strict";

const BURST_SIZE = 12;
const OVERLOAD_DURATION_MS = 4000;
const REQUEST_INTERVAL_MS = 50;
// A browser opens at most six connections to a host: five browse, and one checks out.
const OVERLOAD_PAGES = ["checkout", ...Array(5).fill("browse")];

function createStatusBadge(status) {
  const badge = document.createElement("span");
  badge.className = `status-${status}`;
  return badge;
}

/** Request the endpoint BURST_SIZE times, and show each response's status and Retry-After. */
async function sendBurst(endpoint) {
  const output = endpoint.querySelector("output");
  const url = endpoint.querySelector("a").href;
  const headers = endpoint.dataset.key ? { "X-Api-Key": endpoint.dataset.key } : {};
  output.replaceChildren();
  for (let index = 0; index < BURST_SIZE; index++) {
    const response = await fetch(url, { headers });
    const retryAfter = response.headers.get("Retry-After");
    const badge = createStatusBadge(response.status);
    badge.textContent = retryAfter ? `${response.status} Retry-After: ${retryAfter}` : response.status;
    output.append(badge);
  }
}

/** Load the shop concurrently, and show the count and maximum latency per page and status. */
async function overloadShop() {
  const output = document.querySelector("#overload output");
  const deadline = performance.now() + OVERLOAD_DURATION_MS;
  const statsByOutcome = new Map();

  function recordResponse(page, status, latencyMs) {
    const outcome = `${page} ${status}`;
    if (!statsByOutcome.has(outcome)) {
      statsByOutcome.set(outcome, { count: 0, maxLatencyMs: 0, badge: createStatusBadge(status) });
    }
    const stats = statsByOutcome.get(outcome);
    stats.count += 1;
    stats.maxLatencyMs = Math.max(stats.maxLatencyMs, latencyMs);
    stats.badge.textContent = `${page}: ${stats.count} × ${status}, slowest ${stats.maxLatencyMs} ms`;
    output.replaceChildren(...Array.from(statsByOutcome.values(), ({ badge }) => badge));
  }

  async function requestUntilDeadline(page, connectionIndex) {
    while (performance.now() < deadline) {
      const startedAt = performance.now();
      // Each connection has its own URL, because a browser may serialize identical requests.
      const response = await fetch(`/shop/${page}/?${connectionIndex}`);
      recordResponse(page, response.status, Math.round(performance.now() - startedAt));
      await new Promise((resolve) => setTimeout(resolve, REQUEST_INTERVAL_MS));
    }
  }

  await Promise.all(OVERLOAD_PAGES.map(requestUntilDeadline));
}

for (const endpoint of document.querySelectorAll(".endpoint[data-key]")) {
  endpoint.querySelector("button").addEventListener("click", () => sendBurst(endpoint));
}
document.querySelector("#overload button")?.addEventListener("click", overloadShop);
