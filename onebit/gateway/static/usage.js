// Requests and tokens of each key and model: today, and in the days that the server sends.

import { $, h, holdsSelection, patch } from "./dom.js";
import { count } from "./format.js";

const HEADINGS = ["Requests today", "Tokens today", "Requests, 30 days", "Tokens, 30 days"];

function sums(rows) {
  const sum = (figure) => rows.reduce((total, row) => total + figure(row), 0);
  return [sum((row) => row.requests), sum((row) => row.prompt_tokens + row.completion_tokens)];
}

export function drawUsage({ usage, today, key }) {
  $("usage").hidden = key == null;
  if (holdsSelection($("usage-rows"))) return;
  const groups = [...Map.groupBy(usage, (row) => `${row.key}\n${row.model}`)].sort(([a], [b]) => a.localeCompare(b));
  const line = ([name, rows]) => {
    const figures = [...sums(rows.filter(({ day }) => day === today)), ...sums(rows)];
    const who = h("th", { scope: "row" }, rows[0].key, h("small", null, rows[0].model));
    return h("tr", { "data-key": name }, who, figures.map((figure) => h("td", null, count(figure))));
  };
  const head = h("tr", null, ["Key and model", ...HEADINGS].map((text) => h("th", { scope: "col" }, text)));
  const table = h("table.usage", null, h("thead", null, head), h("tbody", null, groups.map(line)));
  patch($("usage-rows"), [groups.length ? table : h("p.muted", null, "Nothing has been asked yet.")]);
}
