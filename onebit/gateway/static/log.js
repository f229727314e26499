// The log. A filter searches the whole file, and the lines stand still while someone is reading them.

import { get } from "./api.js";
import { $, holdsSelection, isAtEnd, keepEndInView } from "./dom.js";

const LINES = 300;
const SEARCH_EVERY_MS = 5000;
const TYPING_MS = 200;

const box = $("log-lines");
let shown = { wanted: null, at: 0 };
let typing;

const beingRead = () => !isAtEnd(box) || holdsSelection(box);

function showPause() {
  $("log-paused").hidden = $("log-resume").hidden = !beingRead();
}

/** A log that cannot be read is this panel's trouble, and not the server's. */
async function textOf(wanted) {
  try {
    const { lines } = await get(`log?${new URLSearchParams({ lines: LINES, match: wanted })}`);
    return lines.join("\n") || (wanted ? "No line of the log holds that." : "The log is empty.");
  } catch (error) {
    if (error.status >= 500) return error.message;
    throw error;
  }
}

export function forgetLog() {
  shown = { wanted: null, at: 0 };
  box.replaceChildren();
}

export async function updateLog(forced = false) {
  const wanted = $("log-filter").value.trim();
  const stays = () => !forced && wanted === shown.wanted && beingRead();
  if (stays() || (!forced && wanted && wanted === shown.wanted && Date.now() - shown.at < SEARCH_EVERY_MS)) return;
  const text = await textOf(wanted);
  if (stays() || $("board").hidden || wanted !== $("log-filter").value.trim()) return;
  shown = { wanted, at: Date.now() };
  if (forced || box.textContent !== text) box.textContent = text; // That ends a selection too.
  box.scrollTop = box.scrollHeight;
  showPause();
}

// The next poll reports a server that does not answer.
const updateNow = () => updateLog(true).catch(() => {});

$("log-filter").addEventListener("input", () => {
  clearTimeout(typing);
  typing = setTimeout(updateNow, TYPING_MS);
});
$("log-resume").addEventListener("click", updateNow);
box.addEventListener("scroll", showPause);
document.addEventListener("selectionchange", showPause);
keepEndInView(box);
