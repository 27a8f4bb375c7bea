"use strict";
// The pages work without this. It shows local times, keeps the worklist current, and copies a link.

const REFRESH_MS = 5000;
const PATIENCE_MS = 15000;
const DAY_AND_TIME = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "short" });
const byId = (id) => document.getElementById(id);

function showLocalTimes(page) {
  for (const time of page.querySelectorAll("time")) {
    time.textContent = DAY_AND_TIME.format(new Date(time.dateTime));
  }
}

// Children that have not changed are left in place, so they keep the focus and any selected text.
function update(shown, fresh) {
  const old = new Map([...shown.children].map((child) => [child.outerHTML, child]));
  const wanted = [...fresh.children].map((child) => old.get(child.outerHTML) ?? child);
  for (const child of old.values()) {
    if (!wanted.includes(child)) child.remove();
  }
  wanted.forEach((child, place) => {
    if (shown.children[place] !== child) shown.insertBefore(child, shown.children[place] ?? null);
  });
}

async function refresh() {
  if (document.hidden) return;
  try {
    const answer = await fetch(location.href, { signal: AbortSignal.timeout(PATIENCE_MS) });
    if (answer.status === 401) return location.reload(); // the session has ended, so the cases must leave the screen
    if (!answer.ok) throw new Error(answer.statusText);
    const page = new DOMParser().parseFromString(await answer.text(), "text/html");
    showLocalTimes(page);
    for (const id of ["jobs", "paging", "updated"]) update(byId(id), page.getElementById(id));
    byId("stale").hidden = true;
  } catch {
    byId("stale").hidden = false;
  }
}

async function keepCurrent() {
  await refresh();
  setTimeout(keepCurrent, REFRESH_MS);
}

function offerToCopy(link, button) {
  link.textContent = link.href; // whole, even if the server does not know its own address
  button.hidden = !navigator.clipboard; // which needs HTTPS or localhost
  button.addEventListener("click", async () => {
    await navigator.clipboard.writeText(link.href);
    button.textContent = "Copied";
  });
}

showLocalTimes(document);
if (byId("link")) offerToCopy(byId("link"), byId("copy"));
if (byId("jobs")) {
  setTimeout(keepCurrent, REFRESH_MS);
  document.addEventListener("visibilitychange", refresh);
  const filter = byId("filter");
  for (const choice of filter.querySelectorAll("select")) choice.addEventListener("change", () => filter.submit());
  filter.elements.q.focus({ preventScroll: true });
  filter.elements.q.select(); // so that the next scan of a barcode replaces the last
}
