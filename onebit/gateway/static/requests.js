// The table of requests, newest first. Every time bar is drawn to one scale: that of the longest request shown.

import { get } from "./api.js";
import { bar } from "./charts.js";
import { $, h, holdsSelection, patch, withCode } from "./dom.js";
import { count, delay, moment } from "./format.js";

const KEPT = 1000;
const FIRST_ROWS = 10;
const TONES = { failed: "bad", rejected: "warn", abandoned: "warn" };
const TOKENS = ["computed", "reused", "written"];

let server = null;
let ended = [];
let running = [];
let rows = FIRST_ROWS;

/** An answer that is not streamed may not say where prefill ended. */
function stages(request) {
  const { load_seconds: load, queue_seconds: queue, prefill_seconds: prefill, decode_seconds: decode } = request;
  if (request.outcome === "running" && !request.engine_seconds) return { waiting: request.total_seconds };
  const before = { load, prepare: request.prepare_seconds, queue };
  return prefill == null ? { ...before, unsplit: request.engine_seconds } : { ...before, prefill, decode };
}

function timeCell(request, longest) {
  const parts = Object.entries(stages(request));
  const words = parts
    .filter(([, seconds]) => seconds >= Math.max(0.0005, request.total_seconds / 100))
    .map(([stage, seconds]) => `${stage === "unsplit" ? "prefill and decode" : stage} ${delay(seconds)}`)
    .map((text) => text.replaceAll(" ", "\u00a0"))
    .join(" · ");
  const shares = Object.fromEntries(parts.map(([stage, seconds]) => [stage, seconds / longest]));
  return h(
    "td.time",
    null,
    h("div.split", null, bar(words || "no time at a model", shares), h("b", null, delay(request.total_seconds))),
    h("small", null, words),
  );
}

const slotName = ({ slot }) => (slot == null ? null : `slot ${slot}`);
const tokenCell = (unit, tokens) =>
  h(tokens == null ? "td.tokens.unknown" : "td.tokens", { "data-unit": unit }, count(tokens));

function row(request, longest) {
  const { id, model, asked_model: asked, route, program, client, key_name: key, outcome, cause, adaptations } = request;
  const notes = [
    route,
    asked && asked !== model && `asked for ${asked}`,
    request.cache,
    adaptations.length > 0 && `adapted: ${adaptations.join(", ")}`,
  ];
  return h(
    "tr",
    { "data-key": id },
    h("td.when", null, moment(request.time), h("small", null, id)),
    h(`td.status.${TONES[outcome] ?? "plain"}`, null, h("b", null, request.status ?? "…"), h("small", null, outcome)),
    h("td.who", { title: program }, program?.split(" ")[0] ?? "", h("small", null, client, key ? `, key ${key}` : "")),
    h(
      "td.what",
      null,
      model ?? "",
      h("small", null, notes.filter(Boolean).join(" · ")),
      cause ? h(outcome === "failed" ? "small.bad-text" : "small", null, withCode(cause)) : null,
    ),
    h("td.place", null, slotName(request), request.conversation && h("code", null, request.conversation)),
    TOKENS.map((unit) => tokenCell(unit, request[`${unit}_tokens`])),
    timeCell(request, longest),
  );
}

function table(requests) {
  const longest = Math.max(...requests.map((each) => each.total_seconds));
  const heading = (selector, text) => h(selector, { scope: "col" }, text);
  const headings = [
    heading("th.when", "Began"),
    heading("th.status", "Status"),
    heading("th.who", "Client"),
    heading("th", "Model"),
    heading("th.place", "Conversation"),
    ...["Computed", "Reused", "Written"].map((text) => heading("th.tokens", text)),
    heading("th.time", "Time"),
  ];
  const body = h("tbody", null, requests.map((each) => row(each, longest)));
  return h("table.requests", null, h("thead", null, h("tr", null, headings)), body);
}

function words(request) {
  const { id, status, outcome, program, client, key_name: key, model, asked_model, route, cause, cache } = request;
  const all = [id, status, outcome, program, client, key && `key ${key}`, model, asked_model, route, cause, cache];
  return [...all, slotName(request), request.conversation, ...request.adaptations].join("\n").toLowerCase();
}

function draw() {
  const wanted = $("requests-filter").value.trim().toLowerCase();
  const found = [...ended, ...running].reverse().filter((each) => !wanted || words(each).includes(wanted));
  const nothing = h("p.muted", null, wanted ? "None of the last 1,000 requests matches." : "No requests yet.");
  patch($("request-rows"), [found.length ? table(found.slice(0, rows)) : nothing]);
  $("requests-more").hidden = found.length <= rows;
}

export function forgetRequests() {
  [server, ended, running] = [null, [], []];
  draw();
}

/** Fetches only what is new. A new server process numbers its requests from 1 again. */
export async function updateRequests(started) {
  if (started !== server) [server, ended] = [started, []];
  const seen = () => ended.at(-1)?.number ?? 0;
  const fresh = await get(`requests?after=${seen()}`);
  if (started !== server) return;
  ended = [...ended, ...fresh.requests.filter((each) => each.number > seen())].slice(-KEPT);
  running = fresh.running;
  const paused = holdsSelection($("request-rows"));
  $("requests-paused").hidden = !paused;
  if (!paused) draw();
}

$("requests-filter").addEventListener("input", draw);
$("requests-more").addEventListener("click", () => {
  rows *= 4;
  draw();
});
