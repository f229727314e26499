// What the status says, as elements: one card for each model, and memory.

import { bar, chart } from "./charts.js";
import { h } from "./dom.js";
import { bytes, commandLine, count, delay, percent, rate, UNKNOWN } from "./format.js";

const TONES = { ready: "good", unloaded: "idle", failed: "bad", "backing-off": "bad" };
const STARTING = ["waiting", "loading", "warming"];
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

function tags({ device, plan, profile, aliases, name }) {
  const others = (aliases ?? []).filter((alias) => alias !== name);
  const all = [
    plan?.gpu ? `${device}: ${plan.gpu}` : device,
    plan?.model?.architecture,
    plan?.mode !== "chat" && plan?.mode,
    plan?.speculation,
    plan?.engine?.name && `engine ${plan.engine.name}`,
    profile && profile !== name && `profile ${profile}`,
    others.length > 0 && `also ${others.join(", ")}`,
  ];
  return h("ul.tags", null, all.filter(Boolean).map((tag) => h("li", null, tag)));
}

function progress({ state, detail, load_progress: share }) {
  if (!STARTING.includes(state)) return state !== "ready" && detail ? h("p.muted", null, detail) : null;
  return h(
    "div.loading",
    null,
    h("div.split", null, h("span", null, detail || state), h("span", null, share == null ? "" : percent(share))),
    h("progress", { max: 1, value: share, "aria-label": "Load progress" }),
  );
}

function notices(model, refusal) {
  const notice = (tone, lead, { message, hint, line }, role) =>
    h(
      `div.notice.${tone}`,
      { role },
      h("p", null, h("b", null, lead), " ", message),
      line ? h("code", null, line) : null,
      hint ? h("p.muted", null, hint) : null,
    );
  const failure = model.last_failure;
  return [
    refusal ? notice("bad", "Not done.", { message: refusal }, "alert") : null,
    failure ? notice(model.state === "ready" ? "past" : "bad", "Last failure.", failure) : null,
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
  return h(
    "dl.figures",
    null,
    figure("Slots busy", `${model.busy} / ${count(model.slots)}`, h("span.pips", null, pips)),
    figure("Queued", count(model.queued)),
    figure("Context per slot", count(model.ctx_per_slot)),
    figure("Requests", count(model.requests)),
    figure("Restarts", count(restarts.reduce((sum, [, times]) => sum + times, 0)), h("small", null, causes)),
  );
}

function charts({ recent, plan, state }) {
  if ((plan && plan.mode !== "chat") || (state !== "ready" && !recent.length)) return null;
  return h(
    "div.charts",
    null,
    chart({ title: "Generation", unit: "tok/s", kind: "speed", field: "tokens_per_second", show: rate, recent }),
    chart({ title: "Time to first token", unit: "", kind: "wait", field: "ttft_seconds", show: delay, recent }),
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

function reasons(plan) {
  if (!plan) return null;
  const setting = (target, value) => {
    if (target in (plan.env ?? {})) return value == null ? `unset ${target}` : `${target}=${value}`;
    return value == null ? target : `${target} ${value}`;
  };
  const row = ({ target, value, source, why }) =>
    h(
      "tr",
      null,
      h("th", { scope: "row" }, h("code", null, setting(target, value))),
      h("td", null, why),
      h("td.muted", null, source),
    );
  const headings = ["Setting", "Why", "From"].map((text) => h("th", { scope: "col" }, text));
  return h(
    "details",
    null,
    h("summary", null, "The plan, and why ", h("span.muted", null, `${bytes(plan.memory?.total_bytes)} to load`)),
    h("table", null, h("thead", null, h("tr", null, headings)), h("tbody", null, plan.reasons.map(row))),
    h("pre.command", null, commandLine(plan)),
  );
}

/** Every part has a place of its own, so one that comes or goes does not disturb the others. */
export function modelCard(model, pending, refusal) {
  const parts = [progress(model), notices(model, refusal), figures(model), charts(model), acceptance(model)];
  return h(
    "article.card.model",
    { "data-key": model.name, "aria-label": model.name },
    h(
      "div.head",
      null,
      h("h2", null, model.name),
      h(`span.pill.${TONES[model.state] ?? "busy"}`, null, model.state),
      h("div.tools", null, buttons(model, pending)),
    ),
    tags(model),
    [...parts, reasons(model.plan)].map((part) => h("div.part", null, part)),
  );
}

export function memory({ pools, available_bytes: available }) {
  const pool = ({ name, capacity_bytes: capacity, planned_bytes: planned, used_bytes: used }) => {
    const whole = capacity || Math.max(planned, used ?? 0);
    return h(
      "div.pool",
      null,
      h("div.split", null, h("b", null, name), h("span.muted", null, capacity ? bytes(capacity) : UNKNOWN)),
      bar(`${name}: ${bytes(planned)} planned`, { used: planned / whole }),
      used == null ? null : bar(`${name}: ${bytes(used)} in use`, { other: used / whole }),
      h(
        "div.legend",
        null,
        h("span.used", null, `${bytes(planned)} planned`),
        used == null ? null : h("span.other", null, `${bytes(used)} in use`),
      ),
    );
  };
  const free = available == null ? [] : [h("p.muted", null, `${bytes(available)} of system memory is available.`)];
  return [...pools.map(pool), ...free];
}
