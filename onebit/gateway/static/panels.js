// What the status says, as elements: one card for each model.

import { cache } from "./cache.js";
import { bar, chart } from "./charts.js";
import { h, withCode } from "./dom.js";
import { bytes, count, delay, moment, percent, rate } from "./format.js";
import { planned } from "./memory.js";

const TONES = { ready: "good", unloaded: "idle", failed: "bad", "backing-off": "bad" };
const STARTING = ["waiting", "loading", "warming"];
const FAILING = ["failed", "backing-off"];
const MOST_PIPS = 16;

function buttons(model, pending) {
  const down = ["unloaded", "failed"].includes(model.state);
  const offered = { Load: down, Unload: !down && model.state !== "stopping", Restart: model.state === "ready" };
  // aria-disabled rather than disabled, which would throw the keyboard's focus away.
  return Object.entries(offered).map(([label, possible]) =>
    h(
      "button",
      {
        type: "button",
        "data-action": label.toLowerCase(),
        "aria-label": `${label} ${model.name}`,
        "aria-disabled": !possible || pending.has(`${label.toLowerCase()} ${model.name}`),
      },
      label,
    ),
  );
}

function tags({ device, plan, profile, aliases, presets, name }) {
  const others = (aliases ?? []).filter((alias) => alias !== name);
  const all = [
    plan?.gpu ? `${device}: ${plan.gpu}` : device,
    plan?.model?.architecture,
    plan?.mode !== "chat" && plan?.mode,
    plan?.speculation,
    plan?.engine?.name && `engine ${plan.engine.name}`,
    profile && profile !== name && `profile ${profile}`,
    others.length > 0 && `also ${others.join(", ")}`,
    presets?.length > 0 && `presets ${presets.join(", ")}`,
  ];
  return h("ul.tags", null, all.filter(Boolean).map((tag) => h("li", null, tag)));
}

function progress({ state, detail, stalled, load_progress: share, last_failure: failure }) {
  if (stalled) return notice("warn", "Stalled.", { message: detail }, "alert");
  const saidElsewhere = state === "ready" || (failure && FAILING.includes(state));
  if (!STARTING.includes(state)) return detail && !saidElsewhere ? h("p.muted", null, withCode(detail)) : null;
  return h(
    "div.loading",
    null,
    h("div.split", null, h("span", null, detail || state), h("span", null, share == null ? "" : percent(share))),
    h("progress", { max: 1, value: share, "aria-label": "Load progress" }),
  );
}

function notice(tone, lead, { message, hint, line }, role) {
  return h(
    `div.notice.${tone}`,
    { role },
    h("p", null, h("b", null, lead), " ", withCode(message)),
    line ? h("code", null, line) : null,
    hint ? h("p.muted", null, withCode(hint)) : null,
  );
}

/** A failure is red only while it holds. An action that failed for that same reason is not shown beside it. */
function notices(model, refusal) {
  const failure = model.last_failure;
  const failing = Boolean(failure) && FAILING.includes(model.state);
  const when = (time) => (time ? ` at ${moment(time)}.` : ".");
  const refused = refusal && !(failing && refusal.message.includes(failure.message));
  return [
    refused ? notice("bad", `${refusal.action} failed${when(refusal.time)}`, refusal, "alert") : null,
    failing ? notice("bad", `Failed${when(failure.time)}`, failure, "alert") : null,
    failure && !failing ? notice("past", `Earlier failure${when(failure.time)}`, failure) : null,
    ...model.warnings.map((warning) => notice("warn", "Warning.", warning)),
  ];
}

function figures(model) {
  const figure = (label, value, extra) => h("div", null, h("dt", null, label), h("dd", null, value, extra));
  const pips = Array.from({ length: model.slots <= MOST_PIPS ? model.slots : 0 }, (_, slot) =>
    h(slot < model.busy ? "i.on" : "i"),
  );
  const restarts = Object.entries(model.restarts ?? {}).filter(([, times]) => times);
  const causes = restarts.map(([cause, times]) => `${cause} ${times}`).join(", ");
  const longest = model.longest_context > model.ctx_per_slot ? `up to ${count(model.longest_context)}` : "";
  return h(
    "dl.figures",
    null,
    figure("Slots busy", `${model.busy} / ${count(model.slots)}`, h("span.pips", null, pips)),
    figure("Queued", count(model.queued)),
    figure("Context per slot", count(model.ctx_per_slot), h("small", null, longest)),
    figure("Requests", count(model.requests)),
    figure("Restarts", count(restarts.reduce((sum, [, times]) => sum + times, 0)), h("small", null, causes)),
  );
}

function charts({ recent, plan, state, requests }) {
  if ((plan && plan.mode !== "chat") || (state !== "ready" && !recent.length)) return null;
  const both = { recent, empty: requests ? "No answer has run to its end yet" : "No requests yet" };
  return h(
    "div.charts",
    null,
    chart({ title: "Generation", unit: "tok/s", kind: "speed", field: "tokens_per_second", show: rate, ...both }),
    chart({ title: "Time to first token", unit: "", kind: "wait", field: "ttft_seconds", show: delay, ...both }),
  );
}

function acceptance(model) {
  if (!model.acceptance.some((each) => each.drafted)) return null;
  const depths = model.acceptance.map(({ depth, drafted, accepted }) => {
    const share = drafted ? accepted / drafted : null;
    return h(
      "div",
      null,
      h("div.split", null, h("span", null, depth), h("b", null, percent(share))),
      bar(`${depth}: ${percent(share)} accepted`, { used: share }),
      h("small", null, drafted ? `${count(accepted)} of ${count(drafted)}` : "nothing drafted"),
    );
  });
  return h("div.acceptance", null, h("h3.label", null, "Draft acceptance by depth"), h("div.depths", null, depths));
}

function commandNote({ command, engine_pid: pid }) {
  const what = pid
    ? "This is what runs. Its address and any folder for slots are this server's, so change them to run it by hand."
    : "At each start onebit adds the engine's address, and any folder that it needs to park slots.";
  return command.includes("***") ? `${what} Secrets are shown as ***.` : what;
}

function reasons(model, copyLabel) {
  const { plan } = model;
  const setting = (target, value) => {
    if (target in (plan.env ?? {})) return value == null ? `unset ${target}` : `${target}=${value}`;
    return value == null ? target : `${target} ${value}`;
  };
  const row = ({ target, value, source, why }) =>
    h(
      "tr",
      null,
      h("th", { scope: "row" }, h("code", null, setting(target, value))),
      h("td", null, withCode(why)),
      h("td.muted", null, source),
    );
  const memory = planned(plan.memory);
  const headings = ["Setting", "Why", "From"].map((text) => h("th", { scope: "col" }, text));
  return h(
    "details",
    null,
    h("summary", null, "The plan, and why ", h("span.muted", null, `${bytes(memory.total)} planned`)),
    h("p.muted.sums", null, memory.sums),
    h("table.reasons", null, h("thead", null, h("tr", null, headings)), h("tbody", null, plan.reasons.map(row))),
    h("pre.command", null, model.command),
    h("p.muted.sums", null, commandNote(model)),
    h("button.copy", { type: "button", "aria-live": "polite" }, copyLabel ?? "Copy the command"),
  );
}

/** Every part has a place of its own, so one that comes or goes does not disturb the others. */
export function modelCard(model, { pending, refusal, copyLabel }) {
  const parts = [
    progress(model),
    notices(model, refusal),
    figures(model),
    charts(model),
    cache(model),
    acceptance(model),
    reasons(model, copyLabel),
  ];
  const state = model.stalled ? "stalled" : model.state;
  return h(
    "article.card.model",
    { "data-key": model.name, "aria-label": model.name },
    h(
      "div.head",
      null,
      h("div.head.name", null, h("h2", null, model.name), h(`span.pill.${TONES[state] ?? "busy"}`, null, state)),
      h("div.tools", null, buttons(model, pending)),
    ),
    tags(model),
    parts.map((part) => h("div.part", null, part)),
  );
}
