// The small charts in a row's details. `charts.py` says what the keys of a `spec` mean.
// The bars stretch to any width. The labels are HTML beside them, so they keep their size.

const CHART_SIDE = 1000; // the width and the height of the drawing, in its own units
const MANY_RULES = 32; // more lines than this are drawn as short ticks

// Where a value lies from the top of the chart, as a share of its height.
function verticalScale(spec, values) {
  const finite = [0, ...values, spec.level?.value, spec.zeros].filter(Number.isFinite);
  const least = Math.min(...finite);
  const most = Math.max(...finite) > least ? Math.max(...finite) : least + 1;
  const warp = spec.log ? Math.log1p : (value) => value;
  const down = (value) => (warp(most) - warp(value)) / (warp(most) - warp(least));
  return { least, most, down };
}

function chartBars(spec, highs, lows, across, down) {
  const [left, right] = (spec.bins ?? spec.ends).map(across);
  const step = (right - left) / highs.length;
  return highs.flatMap((high, at) => {
    if (high === null || (spec.log && !high)) return [];
    const ends = Number.isFinite(high) ? [down(high), down(lows[at])] : [0, 1];
    const box = {
      class: high === Infinity ? "beyond" : high === -Infinity ? "broken" : "bar",
      x: left + at * step,
      y: Math.min(...ends) * CHART_SIDE,
      width: Math.max(highs.length > 150 ? step : step * 0.85, 2),
      height: Math.max(Math.abs(ends[1] - ends[0]) * CHART_SIDE, 8),
    };
    const channel = spec.joined ? `channel ${at * spec.joined}${spec.joined > 1 ? " on" : ""}: ` : "";
    const figure = spec.low ? `${lows[at]} to ${high}` : String(high).replace("Infinity", "∞");
    return [shape("rect", box, shape("title", {}, channel + figure))];
  });
}

function chartLines(spec, across, down) {
  const upright = (kind, value, top) =>
    shape("line", { class: kind, x1: across(value), x2: across(value), y1: top * CHART_SIDE, y2: CHART_SIDE });
  const rules = spec.rules ?? [];
  const lines = rules.map((value) => upright("rule", value, rules.length > MANY_RULES ? 0.85 : 0));
  if (spec.zeros) lines.unshift(upright("zeros", 0, down(spec.zeros)));
  if (spec.level) {
    const y = down(spec.level.value) * CHART_SIDE;
    lines.push(shape("line", { class: "level", x1: 0, x2: CHART_SIDE, y1: y, y2: y }));
  }
  return lines;
}

function chart(spec) {
  const highs = spec.high.map((value) => (value === null ? null : Number(value)));
  const lows = highs.map((_, at) => Number(spec.low?.[at] ?? 0));
  const { least, most, down } = verticalScale(spec, [...highs, ...lows]);
  const [start, stop] = spec.ends;
  const across = (value) => (CHART_SIDE * (value - start)) / (stop - start || 1);
  const svg = shape(
    "svg",
    { viewBox: `0 0 ${CHART_SIDE} ${CHART_SIDE}`, preserveAspectRatio: "none", role: "img", "aria-label": spec.title },
    ...chartBars(spec, highs, lows, across, down),
    ...chartLines(spec, across, down),
  );
  const legend = spec.level ? [element("span", { class: "legend" }, spec.level.label)] : [];
  const figure = (value) => (spec.log ? value.toLocaleString("en", { notation: "compact" }) : value);
  const axis = (kind, ...labels) => element("div", { class: kind }, ...labels.map((text) => element("span", {}, text)));
  const remarks = [spec.remark];
  if (highs.includes(Infinity)) remarks.push("A grey bar is ∞: it has no error.");
  if (highs.includes(-Infinity)) remarks.push("A red bar is −∞.");
  return element(
    "figure",
    { class: "chart" },
    element("figcaption", {}, element("h3", {}, spec.title), ...legend),
    axis("y-axis", figure(most), figure(least)),
    svg,
    axis("x-axis", ...spec.labels),
    element("p", { class: "quiet" }, remarks.filter(Boolean).join(" ")),
  );
}
