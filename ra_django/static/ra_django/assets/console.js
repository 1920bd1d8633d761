"use strict";

const REFRESH_INTERVAL_MS = 3000;
const REFRESH_TIMEOUT_MS = 4000;
const SUMMARY_DEBOUNCE_MS = 300;
const DOUBLE_CLICK_MS = 700;
// For this long after a pointer, touch or scroll event, a click is likely, so nothing may move.
const LAYOUT_FREEZE_MS = 600;
const CLICKABLE_SELECTOR = "a, button, select, [data-key]";

function parseHtml(text) {
  return new DOMParser().parseFromString(text, "text/html");
}

// Return the key that matches a node across refreshes. A link or button with another target differs.
function getNodeKey(node) {
  if (node.nodeType !== Node.ELEMENT_NODE) return node.nodeName;
  const targets = ["href", "action", "formaction", "name"].map((name) => node.getAttribute(name));
  const buttonValue = node.nodeName === "BUTTON" && node.value;
  return node.dataset.key ?? [node.nodeName, node.id, ...targets, buttonValue].join();
}

// Copy the attributes of `source` to `element`. Return false if a visible change was deferred.
function patchAttributes(element, source, { freezeLayout }) {
  if (element.name === "csrfmiddlewaretoken") return true;
  // A form in use keeps the version that it was rendered from, for the server's staleness check.
  if (element.name === "seen" && element.form.matches(":focus-within")) return true;
  let isUpToDate = true;
  for (const name of new Set([...element.getAttributeNames(), ...source.getAttributeNames()])) {
    const value = source.getAttribute(name);
    if (name === "open" || element.getAttribute(name) === value) continue;
    if (freezeLayout && name !== "class") {
      if (name === "hidden") isUpToDate = false;
    } else if (value === null) {
      element.removeAttribute(name);
    } else {
      element.setAttribute(name, value);
    }
  }
  return isUpToDate;
}

// Update `node` to match `source`, and return whether it now does.
// With `freezeLayout`, only text and classes change: no node is added, moved or removed.
function patchNode(node, source, { freezeLayout }) {
  if (node.nodeType !== Node.ELEMENT_NODE) {
    if (node.nodeValue !== source.nodeValue) node.nodeValue = source.nodeValue;
    return true;
  }
  let isUpToDate = patchAttributes(node, source, { freezeLayout });
  const unmatchedByKey = Map.groupBy(node.childNodes, getNodeKey);
  const pairs = [...source.childNodes].map((sourceChild) => ({
    child: unmatchedByKey.get(getNodeKey(sourceChild))?.shift(),
    sourceChild,
  }));
  for (const obsolete of [...unmatchedByKey.values()].flat()) {
    if (!freezeLayout) {
      obsolete.remove();
    } else if (obsolete.nodeType === Node.ELEMENT_NODE) {
      obsolete.classList.add("ra-gone");
      isUpToDate = false;
    }
  }
  let cursor = node.firstChild;
  for (const { child, sourceChild } of pairs) {
    if (child && !patchNode(child, sourceChild, { freezeLayout })) isUpToDate = false;
    if (freezeLayout) {
      if (!child && sourceChild.textContent.trim()) isUpToDate = false;
    } else if (child === cursor) {
      cursor = cursor.nextSibling;
    } else {
      node.insertBefore(child ?? sourceChild.cloneNode(true), cursor);
    }
  }
  return isUpToDate;
}

// Return a function that tells whether the user may be about to click inside `container`.
function trackPointerActivity(container) {
  let lastActivityAt = -Infinity;
  let hoveredElement = null;
  let isTouching = false;
  const listen = (target, type, handleEvent) => {
    const listener = (event) => {
      lastActivityAt = performance.now();
      handleEvent?.(event);
    };
    target.addEventListener(type, listener, { passive: true });
  };
  listen(container, "pointermove", (event) => {
    hoveredElement = event.pointerType === "touch" ? null : event.target;
  });
  listen(container, "pointerleave", () => {
    hoveredElement = null;
  });
  for (const type of ["touchstart", "touchend", "touchcancel"]) {
    listen(container, type, (event) => {
      isTouching = event.touches.length > 0;
    });
  }
  listen(window, "scroll");
  return () =>
    isTouching ||
    performance.now() - lastActivityAt < LAYOUT_FREEZE_MS ||
    Boolean(hoveredElement?.closest(CLICKABLE_SELECTOR));
}

function startAutoRefresh(dashboard) {
  const staleNotice = document.getElementById("ra-stale");
  const deferredNotice = document.getElementById("ra-held");
  const isClickLikely = trackPointerActivity(dashboard);
  let pendingContent = null;
  let timer;

  const applyPendingContent = () => {
    if (!pendingContent) return;
    const freezeLayout = isClickLikely();
    const focused = document.activeElement;
    deferredNotice.hidden = patchNode(dashboard, pendingContent, { freezeLayout });
    if (!freezeLayout) pendingContent = null;
    // Moving a row removes its focus.
    if (focused.isConnected && focused !== document.activeElement) focused.focus({ preventScroll: true });
  };

  const refreshDashboard = async () => {
    clearTimeout(timer);
    if (document.hidden) {
      staleNotice.hidden = false;
      return;
    }
    try {
      const signal = AbortSignal.timeout(REFRESH_TIMEOUT_MS);
      const response = await fetch(location.href, { headers: { "X-Live": "1" }, signal });
      if (!response.ok || response.redirected) throw new Error(response.statusText);
      const page = parseHtml(await response.text());
      pendingContent = dashboard.cloneNode(false);
      pendingContent.append(...page.body.childNodes);
      applyPendingContent();
      staleNotice.hidden = true;
    } catch {
      staleNotice.hidden = false;
    }
    clearTimeout(timer);
    timer = setTimeout(refreshDashboard, REFRESH_INTERVAL_MS);
  };

  document.addEventListener("visibilitychange", refreshDashboard);
  window.addEventListener("pageshow", (event) => {
    if (event.persisted) refreshDashboard();
  });
  timer = setTimeout(refreshDashboard, REFRESH_INTERVAL_MS);
  setInterval(applyPendingContent, LAYOUT_FREEZE_MS / 2);
}

// Keep the “What this rule does” card in step with the form.
function startLiveSummary(summary) {
  const form = summary.closest("form");
  let timer;
  let latestRequestId = 0;
  const refreshSummary = async () => {
    latestRequestId += 1;
    const requestId = latestRequestId;
    const response = await fetch(summary.dataset.describe, { method: "POST", body: new FormData(form) });
    const html = await response.text();
    if (response.ok && !response.redirected && requestId === latestRequestId) summary.innerHTML = html;
  };
  // The admin's date pickers fill their fields without an input event, and then focus them.
  for (const type of ["input", "focusin", "ra-changed"]) {
    form.addEventListener(type, () => {
      clearTimeout(timer);
      timer = setTimeout(refreshSummary, SUMMARY_DEBOUNCE_MS);
    });
  }
  if (!form.querySelector(".errornote")) refreshSummary();
  confirmBeforeDiscarding(form);
}

// Ask before a link with `data-discards` navigates away from unsaved input.
function confirmBeforeDiscarding(form) {
  const serializeForm = () => String(new URLSearchParams(new FormData(form)));
  // A form that was rendered with errors already holds unsaved input.
  const savedState = form.querySelector(".errornote") ? "" : serializeForm();
  form.addEventListener("click", (event) => {
    const prompt = event.target.closest("[data-discards]")?.dataset.discards;
    if (prompt && serializeForm() !== savedState && !confirm(prompt)) event.preventDefault();
  });
}

// Submit with fetch and replace the element `data-updates`, so that the main form keeps its input.
async function submitWithoutNavigation(form, submitter) {
  const response = await fetch(form.action, { method: "POST", body: new FormData(form, submitter) });
  const page = parseHtml(await response.text());
  const replacement = page.getElementById(form.dataset.updates);
  if (!replacement) {
    window.open(response.url);
    return;
  }
  const target = document.getElementById(form.dataset.updates);
  target.replaceChildren(...replacement.childNodes, ...page.querySelectorAll(".messagelist"));
  target.dispatchEvent(new Event("ra-changed", { bubbles: true }));
}

const lastSubmittedAt = new WeakMap();
document.addEventListener("submit", (event) => {
  const form = event.target;
  if (!form.closest(".ra") && !form.dataset.updates) return;
  const isDoubleClick = event.timeStamp - (lastSubmittedAt.get(form) ?? -Infinity) < DOUBLE_CLICK_MS;
  if (isDoubleClick) {
    event.preventDefault();
    return;
  }
  lastSubmittedAt.set(form, event.timeStamp);
  if (form.dataset.updates) {
    event.preventDefault();
    submitWithoutNavigation(form, event.submitter);
  }
});

document.addEventListener("DOMContentLoaded", () => {
  document.documentElement.classList.add("ra-scripted");
  document.querySelectorAll("[data-refresh]").forEach(startAutoRefresh);
  document.querySelectorAll("[data-describe]").forEach(startLiveSummary);
});
