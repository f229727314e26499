// Memory: each pool as planned and as it is now, and what each engine holds. Each bar's figures sum to its whole.

import { bar } from "./charts.js";
import { h } from "./dom.js";
import { bytes, plural, UNKNOWN } from "./format.js";

const NOT_PARTS = ["total_bytes", "paged_bytes"];
const PART_NAMES = { kv: "KV cache", prompt_cache: "prompt cache", checkpoint: "checkpoints" };

/** All that a plan counts against the pools, and the sum that makes it. */
export function planned(memory) {
  const parts = Object.entries(memory ?? {})
    .filter(([key, size]) => key.endsWith("_bytes") && !NOT_PARTS.includes(key) && size)
    .map(([key, size]) => [key.replace(/_bytes$/, ""), size]);
  return {
    total: parts.length ? parts.reduce((sum, [, size]) => sum + size, 0) : memory?.total_bytes,
    sums: parts.map(([name, size]) => `${PART_NAMES[name] ?? name.replaceAll("_", " ")} ${bytes(size)}`).join(" + "),
  };
}

/** Each part is a class name, a size and its words. */
function divided(title, parts) {
  const known = parts.filter(([, size], at) => at === 0 || size > 0);
  const whole = known.reduce((sum, [, size]) => sum + size, 0);
  const texts = known.map(([, size, words]) => `${bytes(size)} ${words}`);
  return [
    h("div.label", null, title),
    bar(`${title}: ${texts.join(", ")}`, Object.fromEntries(known.map(([kind, size]) => [kind, size / whole]))),
    h("div.legend", null, known.map(([kind], at) => h(`span.${kind}`, null, texts[at]))),
  ];
}

function pool({ name, capacity_bytes: capacity, planned_bytes: plan, used_bytes: used, total_bytes: size }) {
  const total = size ?? capacity;
  const asPlanned = [
    ["used", plan, "for models"],
    ["rest", capacity - plan, "left"],
    ["reserve", total - Math.max(capacity, plan), "kept for the system"],
  ];
  const now = [
    ["other", used, "in use"],
    ["rest", total - used, "free"],
  ];
  return h(
    "div.pool",
    null,
    h("div.split", null, h("b", null, name), h("span.muted", null, total ? bytes(total) : UNKNOWN)),
    divided("Planned", asPlanned),
    used == null ? null : divided("Now, all programs", now),
  );
}

function againstPlan(place, size, plan) {
  const parts = [
    ["used", Math.min(size, plan), size > plan ? "as planned" : "held"],
    ["rest", plan - size, "not in use"],
    ["over", size - plan, "over the plan"],
  ];
  return divided(`${place}: ${bytes(size)} of ${bytes(plan)} planned`, parts);
}

function engine({ name, held }) {
  return h(
    "div.pool.engine",
    null,
    h("div.split", null, h("b", null, name), h("span.muted", null, "engine")),
    againstPlan("RAM", held.resident_bytes, held.planned_host_bytes),
    held.gpu_bytes == null ? null : againstPlan("GPU", held.gpu_bytes, held.planned_gpu_bytes),
    held.leaking ? h("p.bad-text", null, "It holds far more than planned.") : null,
    held.replacements ? h("small", null, `Replaced ${plural(held.replacements, "time")} for a leak.`) : null,
  );
}

export function memory({ memory: { pools }, models }) {
  return [...pools.map(pool), ...models.filter((model) => model.held?.resident_bytes != null).map(engine)];
}
