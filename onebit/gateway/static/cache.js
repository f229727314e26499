// A model's prompt cache: what each slot holds, what is parked, and what that has saved.

import { bar } from "./charts.js";
import { h } from "./dom.js";
import { bytes, count, delay, duration, plural } from "./format.js";

const MOST_PARKED = 8;

/** The status's `turns` counts messages. A shared start is no conversation, so no request's row has its code. */
const holding = ({ turns, tokens, busy }) => [turns > 0 && plural(turns, "message"), !busy && plural(tokens, "token")];
const heading = (title, { turns, conversation }) =>
  h("div.split", null, h("b", null, title), h("code", { title: "Conversation" }, turns ? conversation : ""));
const idle = ({ idle_seconds: seconds }) => (seconds == null ? "" : `idle ${duration(seconds)}`);
const line = (parts) => h("div.muted", null, parts.filter(Boolean).join(" · "));

function slot(entry, context) {
  const empty = !entry.conversation && !entry.tokens;
  return h(
    entry.busy ? "div.slot.working" : "div.slot",
    null,
    heading(`Slot ${entry.slot}`, entry),
    bar(`${entry.busy ? "at least " : ""}${count(entry.tokens)} of ${count(context)} tokens`, { used: entry.tokens / context }),
    empty ? null : line(holding(entry)),
    line([entry.busy ? "working" : empty ? "empty" : idle(entry)]),
  );
}

function parked(entry) {
  return h(
    "div.slot.parked",
    null,
    heading(entry.shared_start ? "Shared start" : "Parked", entry),
    line(holding(entry)),
    line([`${bytes(entry.bytes)} ${entry.place === "disk" ? "on disk" : "in memory"}`]),
    line([idle(entry)]),
  );
}

function parking({ parked: entries, parked_bytes: size, parked_limit_bytes: limit }) {
  if (!entries.length) return [];
  const recent = entries.toSorted((a, b) => a.idle_seconds - b.idle_seconds).slice(0, MOST_PARKED);
  const more = entries.length > recent.length ? `, the latest ${recent.length} shown` : "";
  return [
    h(
      "div.split",
      null,
      h("h3.label", null, `${count(entries.length)} parked${more}`),
      h("small", null, `${bytes(size)} of ${bytes(limit)}`),
    ),
    h("div.slots", null, recent.map(parked)),
  ];
}

export function cache({ cache: state, longest_context: longest, ctx_per_slot: share, plan }) {
  if (!state || plan.mode !== "chat" || !(state.slots.length || state.parked.length)) return null;
  const saved = state.saved_seconds < 60 ? delay(state.saved_seconds) : duration(state.saved_seconds);
  const summary = state.reused_tokens ? `${plural(state.reused_tokens, "token")} reused, about ${saved} of prefill saved` : "";
  return h(
    "div.cache",
    null,
    h("div.split", null, h("h3.label", null, "Prompt cache"), h("small", null, summary)),
    h("div.slots", null, state.slots.map((entry) => slot(entry, longest ?? share))),
    parking(state),
  );
}
