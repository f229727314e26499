// Polls the server, and wires the page's controls.

import { ApiError, get, key, remembered, request } from "./api.js";
import { clearChat, offerModels } from "./chat.js";
import { $, following, patch, setText } from "./dom.js";
import { duration } from "./format.js";
import { memory, modelCard } from "./panels.js";

const POLL_MS = 1000;
const LOG_LINES = 300;
const THEMES = ["auto", "light", "dark"];

const pending = new Set();
const refusals = new Map();
let logLines = [];
let timer;
let round = 0;

function health(tone, text, trouble = "") {
  $("health").className = `pill ${tone}`;
  setText($("health"), text);
  setText($("trouble"), trouble);
  $("trouble").hidden = !trouble;
  $("board").classList.toggle("stale", Boolean(trouble));
  document.title = `onebit: ${text}`;
}

function drawLog() {
  const box = $("log-lines");
  const selection = getSelection();
  if (!selection.isCollapsed && box.contains(selection.anchorNode)) return;
  const wanted = $("log-filter").value.toLowerCase();
  const lines = logLines.filter((line) => line.toLowerCase().includes(wanted));
  following(box, () => setText(box, lines.join("\n")));
}

function draw(status) {
  const first = $("board").hidden;
  $("unlock").hidden = true;
  $("board").hidden = false;
  $("forget").hidden = !key.get();
  health(status.ready ? "good" : "busy", status.ready ? "serving" : "not ready");
  const about = [!status.ready && status.detail, `v${status.version}`, `up ${duration(status.uptime_seconds)}`];
  setText($("about"), about.filter(Boolean).join(" · "));
  patch($("models"), status.models.map((model) => modelCard(model, pending, refusals.get(model.name))));
  patch($("memory"), memory(status.memory));
  offerModels(status.models);
  drawLog();
  if (first && location.hash === "#log") $("log-lines").focus();
}

function lock(refused) {
  key.set(null);
  health("idle", "locked");
  setText($("about"), "");
  $("board").hidden = $("forget").hidden = true;
  $("unlock").hidden = false;
  $("refused").hidden = !refused;
  $("key").focus();
}

async function poll() {
  clearTimeout(timer);
  const mine = ++round;
  try {
    const [status, log] = await Promise.all([get("status"), get(`log?lines=${LOG_LINES}`)]);
    if (mine !== round) return;
    logLines = log.lines;
    draw(status);
  } catch (error) {
    if (mine !== round) return;
    if (error.status === 401) return lock(key.get() != null);
    const cause = error instanceof ApiError ? error.message : "The server does not answer.";
    health("bad", "offline", `${cause} This page keeps trying.`);
  }
  if (!document.hidden) timer = setTimeout(poll, POLL_MS);
}

$("models").addEventListener("click", async ({ target }) => {
  const button = target.closest("button[data-action]");
  if (!button || button.getAttribute("aria-disabled") === "true") return;
  const model = button.closest("article").dataset.key;
  const job = `${button.dataset.action} ${model}`;
  button.setAttribute("aria-disabled", true);
  pending.add(job);
  refusals.delete(model);
  try {
    await request(button.dataset.action, { body: { model } });
  } catch (error) {
    refusals.set(model, error.message);
  }
  pending.delete(job);
  poll();
});

$("unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  const typed = $("key").value.trim();
  $("key").value = "";
  // No key holds anything else, and fetch would throw on it.
  if (!/^[ -~]+$/.test(typed)) return lock(true);
  key.set(typed);
  poll();
});

$("forget").addEventListener("click", () => {
  key.set(null);
  clearChat();
  poll();
});

const theme = remembered("localStorage", "onebit-theme");

function applyTheme() {
  document.documentElement.dataset.theme = theme.get() ?? "auto";
  setText($("theme"), `Theme: ${document.documentElement.dataset.theme}`);
}

$("theme").addEventListener("click", () => {
  theme.set(THEMES[(THEMES.indexOf(theme.get() ?? "auto") + 1) % THEMES.length]);
  applyTheme();
});

$("log-filter").addEventListener("input", drawLog);
document.addEventListener("visibilitychange", () => document.hidden || !$("unlock").hidden || poll());
applyTheme();
poll();
