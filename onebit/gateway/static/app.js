// Polls the server, and wires the page's controls.

import { get, key, remembered, request } from "./api.js";
import { clearChat, offerModels } from "./chat.js";
import { $, copy, patch, setText, withCode } from "./dom.js";
import { duration } from "./format.js";
import { forgetLog, updateLog } from "./log.js";
import { memory } from "./memory.js";
import { modelCard } from "./panels.js";
import { forgetRequests, updateRequests } from "./requests.js";
import { drawUsage } from "./usage.js";

const POLL_MS = 1000;
const COPIED_MS = 2000;
const THEMES = ["auto", "light", "dark"];

const pending = new Set();
/** By model: the action that last failed, and the engine that was ready when it was tried, if any. */
const refusals = new Map();
const copyLabels = new Map();
let latest = null;
let timer;
let round = 0;

function health(tone, text, trouble = "") {
  $("health").className = `pill ${tone}`;
  setText($("health"), text);
  patch($("trouble"), withCode(trouble).map((part) => (part.nodeType ? part : new Text(part))));
  $("trouble").hidden = !trouble;
  $("board").classList.toggle("stale", Boolean(trouble));
  document.title = `onebit: ${text}`;
}

function drawModels() {
  const card = (model) =>
    modelCard(model, { pending, refusal: refusals.get(model.name), copyLabel: copyLabels.get(model.name) });
  if (latest) patch($("models"), latest.models.map(card));
}

const readyEngine = ({ state, engine_pid: pid }) => (state === "ready" ? pid : null);

/** A failed action is shown until its model has a new engine ready, or another action is tried. */
function forgetOldRefusals(models) {
  for (const model of models.filter(({ state }) => state === "ready")) {
    if (refusals.get(model.name)?.engine !== readyEngine(model)) refusals.delete(model.name);
  }
}

function showBoard(asAdmin) {
  $("unlock").hidden = true;
  $("board").hidden = false;
  $("board").classList.toggle("ordinary", !asAdmin);
  $("forget").hidden = !key.get();
}

/** An ordinary key may not read the status, so it is never told that all is well. */
async function askAsOrdinaryKey() {
  const refusal = await get("../health").then(() => null, (error) => error.message);
  return { refusal, cards: (await get("../v1/models")).data };
}

/** An ordinary key gets the chat, and its own requests and usage. */
function drawForKey(name, { cards, refusal }) {
  showBoard(false);
  health(refusal ? "busy" : "idle", refusal ? "not ready" : "connected");
  setText($("about"), [refusal, `key ${name}`].filter(Boolean).join(" · "));
  offerModels(cards.map(({ id, mode, state }) => ({ name: id, plan: { mode }, state })));
}

function draw(status) {
  const first = $("board").hidden;
  showBoard(true);
  if (!status.ready) health("busy", "not ready");
  else if (status.models.some(({ stalled }) => stalled)) health("busy", "engine stalled");
  else health("good", "serving");
  const about = [!status.ready && status.detail, `v${status.version}`, `up ${duration(status.uptime_seconds)}`];
  setText($("about"), about.filter(Boolean).join(" · "));
  latest = status;
  forgetOldRefusals(status.models);
  drawModels();
  patch($("memory"), memory(status));
  offerModels(status.models);
  if (first && location.hash === "#log") $("log-lines").focus();
}

/** The next key may be another person's, so nothing of this one's stays in the page. */
function lock(refused) {
  key.set(null);
  round++; // Drops the answers that are on their way.
  latest = null;
  refusals.clear();
  clearChat();
  forgetRequests();
  forgetLog();
  for (const id of ["models", "memory", "usage-rows", "chat-model"]) $(id).replaceChildren();
  for (const id of ["prompt", "requests-filter", "log-filter"]) $(id).value = "";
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
    const own = await get("usage");
    const shown = await (own.admin ? get("status") : askAsOrdinaryKey());
    if (mine !== round) return;
    if (own.admin) draw(shown);
    else drawForKey(own.key, shown);
    drawUsage(own);
    await Promise.all([updateRequests(own.started), own.admin && updateLog()]);
    if (mine !== round) return;
  } catch (error) {
    if (mine !== round) return;
    if (error.status === 401) return lock(key.get() != null);
    setText($("about"), "");
    health("bad", error.status ? `error ${error.status}` : "offline", `${error.message} This page keeps trying.`);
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
  const engine = readyEngine(latest.models.find(({ name }) => name === model));
  try {
    await request(button.dataset.action, { body: { model } });
  } catch (error) {
    refusals.set(model, { action: button.textContent, message: error.message, time: Date.now() / 1000, engine });
  }
  pending.delete(job);
  drawModels(); // A server whose only model failed has ended, and the reason must still be shown.
  poll();
});

$("models").addEventListener("click", async ({ target }) => {
  if (!target.matches("button.copy")) return;
  const card = target.closest("article");
  const copied = await copy(card.querySelector(".command"));
  copyLabels.set(card.dataset.key, copied ? "Copied" : "Selected: copy it now");
  drawModels();
  setTimeout(() => copyLabels.delete(card.dataset.key), COPIED_MS);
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
  lock(false);
  poll(); // The server may no longer ask for a key.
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

document.addEventListener("visibilitychange", () => document.hidden || !$("unlock").hidden || poll());
applyTheme();
poll();
