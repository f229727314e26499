// Charts and bars, as SVG that stretches with its box.

import { h } from "./dom.js";
import { clock, UNKNOWN } from "./format.js";

const WIDTH = 300;
const HEIGHT = 100;

/** A round number at or above the largest value. */
function ceiling(largest) {
  if (!(largest > 0)) return 1;
  const unit = 10 ** Math.floor(Math.log10(largest));
  return [1, 1.5, 2, 3, 4, 5, 6, 8, 10].find((step) => step * unit >= largest) * unit;
}

function median(values) {
  const sorted = [...values].sort((a, b) => a - b);
  return (sorted[(sorted.length - 1) >> 1] + sorted[sorted.length >> 1]) / 2;
}

function plot(points, top, show, label) {
  const step = WIDTH / Math.max(points.length - 1, 1);
  const x = (index) => (points.length > 1 ? index * step : WIDTH / 2);
  const places = points.map(({ value }, i) => `${x(i).toFixed(1)} ${(HEIGHT * (1 - value / top)).toFixed(1)}`);
  const line = `M${places.join("L")}`;
  return h(
    "svg",
    { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, preserveAspectRatio: "none", role: "img", "aria-label": label },
    [0, HEIGHT / 2, HEIGHT].map((y) => h("line.grid", { x1: 0, x2: WIDTH, y1: y, y2: y })),
    h("path.area", { d: `${line}V${HEIGHT}H${x(0)}Z` }),
    h("path.line", { d: line }),
    h("path.dot", { d: `M${places.at(-1)}h0` }),
    points.map(({ time, value }, i) => {
      const left = Math.max(0, x(i) - step / 2);
      const width = Math.min(WIDTH, x(i) + step / 2) - left;
      const tip = `${show(value)} at ${clock(time)}`;
      return h("rect.spot", { x: left, y: 0, width, height: HEIGHT }, h("title", null, tip));
    }),
  );
}

/** One point for each request that has the figure, oldest first. */
export function chart({ title, unit, kind, recent, field, show, empty }) {
  const points = recent.filter((each) => each[field] != null).map((r) => ({ time: r.time, value: r[field] }));
  const values = points.map((each) => each.value);
  const top = ceiling(Math.max(...values) * 1.1);
  const summary = values.length ? `median ${show(median(values))} of the last ${values.length}` : "";
  return h(
    `figure.chart.${kind}`,
    null,
    h(
      "figcaption",
      null,
      h("span.label", null, title),
      h("strong", null, values.length ? show(values.at(-1)) : UNKNOWN, h("small", null, unit)),
      h("span.muted", null, summary),
    ),
    values.length
      ? h(
          "div.plot",
          null,
          h("div.axis", { "aria-hidden": true }, h("span", null, show(top)), h("span", null, "0")),
          plot(points, top, show, `${title}: ${summary}`),
        )
      : h("div.plot.empty", null, empty),
  );
}

/** Shares from 0 to 1 by class name, side by side in order. */
export function bar(label, shares) {
  const place = (share) => `${(share * 100).toFixed(1)}%`;
  let filled = 0;
  const parts = Object.entries(shares).map(([kind, share]) => {
    const [x, width] = [filled, Math.min(1 - filled, Math.max(0, share || 0))];
    filled += width;
    return h(`rect.${kind}`, { x: place(x), width: place(width), height: "100%" });
  });
  return h("svg.bar", { role: "img", "aria-label": label }, h("title", null, label), parts);
}
