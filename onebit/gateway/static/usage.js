// Requests and tokens of each key and model: today, and in the days that the server sends.

import { $, h, patch } from "./dom.js";
import { plural } from "./format.js";

const HEADINGS = ["Key and model", "Today", "30 days"];

function cell(rows) {
  const sum = (figure) => rows.reduce((total, row) => total + figure(row), 0);
  const tokens = sum((row) => row.prompt_tokens + row.completion_tokens);
  return h("td", null, plural(tokens, "token"), h("small", null, plural(sum((row) => row.requests), "request")));
}

export function drawUsage({ usage, today, key }) {
  $("usage").hidden = key == null;
  const groups = [...Map.groupBy(usage, (row) => `${row.key}\n${row.model}`)].sort(([a], [b]) => a.localeCompare(b));
  const line = ([name, rows]) => {
    const who = h("th", { scope: "row" }, rows[0].key, h("small", null, rows[0].model));
    return h("tr", { "data-key": name }, who, cell(rows.filter(({ day }) => day === today)), cell(rows));
  };
  const head = h("tr", null, HEADINGS.map((text) => h("th", { scope: "col" }, text)));
  const table = h("table.usage", null, h("thead", null, head), h("tbody", null, groups.map(line)));
  patch($("usage-rows"), [groups.length ? table : h("p.muted", null, "Nothing has been asked yet.")]);
}
