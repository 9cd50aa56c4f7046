// How a box and an edge look, and the legend that explains them.

const COLOUR_SPAN = 25; // the dB from the darkest colour to the palest
const HARMLESS_DB = 30; // a node above this never gets the darkest colour, even if it is the worst
const COLOUR_RAMP = [[59, 15, 112], [140, 41, 129], [222, 73, 104], [254, 159, 109], [252, 244, 190]];
const LABEL_LETTERS = 28;
const FACT_LETTERS = 36;

// An item's figure. An estimate has the mark that it has in the table.
function decibelsOf(item) {
  return item.db === null ? "" : `${item.estimated ? "≈" : ""}${item.db.toFixed(1)} dB`;
}

// The figure that gets the darkest colour, given the worst node's.
function darkestFor(worst) {
  return worst <= HARMLESS_DB ? worst : Math.max(HARMLESS_DB, worst - COLOUR_SPAN / 2);
}

function paintFor(db, worst) {
  if (db === null) return { fill: "var(--card)", ink: "var(--ink)" };
  const at = Math.min((db - darkestFor(worst)) / COLOUR_SPAN, 1) * (COLOUR_RAMP.length - 1);
  const [low, high] = [COLOUR_RAMP[Math.floor(at)], COLOUR_RAMP[Math.ceil(at)]];
  const mixed = low.map((part, channel) => part + (high[channel] - part) * (at % 1));
  return { fill: `rgb(${mixed.join(" ")})`, ink: at < 1.8 ? "#fff" : "#000" };
}

function endOf(text, letters) {
  return text.length > letters ? `…${text.slice(1 - letters)}` : text;
}

// `worst` is the figure of the worst node in the graph.
function boxFor(item, label, worst) {
  const paint = paintFor(item.db, worst);
  const what = item.members ? plural(item.members.length, "node") : item.op;
  const facts = [what, item.format, decibelsOf(item)].filter(Boolean).join(" · ");
  const outline = (margin) => ({
    x: -BOX.width / 2 - margin,
    y: -BOX.height / 2 - margin,
    width: BOX.width + 2 * margin,
    height: BOX.height + 2 * margin,
    rx: 5,
  });
  const box = shape(
    "g",
    { class: "box", transform: `translate(${item.x} ${item.y})` },
    shape("title", {}, item.name),
    shape("rect", { ...outline(0), fill: paint.fill }),
    shape("rect", { ...outline(5), class: "ring" }),
    shape("text", { y: -3, fill: paint.ink }, item.members ? `▸ ${endOf(label, LABEL_LETTERS - 2)}` : endOf(label, LABEL_LETTERS)),
    shape("text", { y: 12, fill: paint.ink }, endOf(facts, FACT_LETTERS)),
  );
  box.classList.toggle("folded", Boolean(item.members));
  box.classList.toggle("float", item.format === "float");
  return box;
}

function edgeFor({ points, isIndirect }) {
  const path = `M${points.map(({ x, y }) => `${x} ${y}`).join("L")}`;
  return shape("path", { class: isIndirect ? "edge indirect" : "edge", d: path });
}

function legendFor(nodes, measure) {
  const worst = worstOf(nodes).db;
  if (worst === null) return [];
  const stops = COLOUR_RAMP.map((colour) => `rgb(${colour})`);
  const ramp = element("span", { class: "ramp", style: `background: linear-gradient(90deg, ${stops})` });
  const estimates = nodes.some((node) => node.estimated) ? "≈ marks an estimate. " : "";
  const darkest = darkestFor(worst);
  const scale = element("span", { class: "scale" }, darkest.toFixed(0), ramp, `${(darkest + COLOUR_SPAN).toFixed(0)} dB or more`);
  return [scale, `The colour shows ${measure}. A block has the figure of its worst node. `, estimates];
}
