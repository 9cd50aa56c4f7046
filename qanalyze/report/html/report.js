// Sorting, filtering and opening rows. Text from the model only ever enters as a text node.
"use strict";

const FIRST_ROWS = 200; // a longer table shows the rest on request, so that it stays quick
const FILTER_FROM = 12;
const CHART = { width: 640, height: 150, left: 52, top: 8, bottom: 22 };
const details = JSON.parse(document.getElementById("details").textContent);
const collator = new Intl.Collator("en", { numeric: true });
const openers = new Map(); // for each place in `details`: its name, and how to bring it into view

function fill(node, attributes, children) {
  for (const [key, value] of Object.entries(attributes)) node.setAttribute(key, value);
  node.append(...children);
  return node;
}

function element(tag, attributes = {}, ...children) {
  return fill(document.createElement(tag), attributes, children);
}

const svgSource = element("template");
svgSource.innerHTML = "<svg></svg>";

function shape(tag, attributes = {}, ...children) {
  const space = svgSource.content.firstChild.namespaceURI;
  return fill(document.createElementNS(space, tag), attributes, children);
}

function spelt(value) {
  return String(value).replace("Infinity", "∞");
}

function chart(spec) {
  const highs = spec.high.map((value) => (value === null ? null : Number(value)));
  const lows = highs.map((_, at) => Number(spec.low?.[at] ?? 0));
  const finite = [0, ...highs, ...lows].filter(Number.isFinite);
  const warp = spec.log ? Math.log1p : (value) => value;
  const least = Math.min(...finite);
  const most = Math.max(...finite) > least ? Math.max(...finite) : least + 1;
  const floor = CHART.height - CHART.bottom;
  const room = CHART.width - CHART.left;
  const y = (value) => {
    const share = (warp(Math.min(Math.max(value, least), most)) - warp(least)) / (warp(most) - warp(least));
    return floor - share * (floor - CHART.top);
  };
  const svg = shape("svg", { viewBox: `0 0 ${CHART.width} ${CHART.height}`, role: "img" });
  const step = room / highs.length;
  highs.forEach((high, at) => {
    if (high === null || (spec.log && !high)) return;
    const ends = Number.isFinite(high) ? [y(high), y(lows[at])] : [CHART.top, floor];
    const first = at * spec.joined;
    const place = !spec.joined ? "" : `channel ${first}${spec.joined > 1 ? " on" : ""}: `;
    const figure = spec.low ? `${lows[at]} to ${high}` : spelt(high);
    const box = {
      class: high === Infinity ? "beyond" : high === -Infinity ? "broken" : "bar",
      x: CHART.left + at * step,
      y: Math.min(...ends),
      width: step > 4 ? step * 0.8 : step,
      height: Math.max(Math.abs(ends[1] - ends[0]), 1),
    };
    svg.append(shape("rect", box, shape("title", {}, place + figure)));
  });
  for (const level of (spec.marks ?? []).filter(Number.isFinite)) {
    svg.append(shape("line", { class: "mark", x1: CHART.left, x2: CHART.width, y1: y(level), y2: y(level) }));
  }
  const [start, stop] = spec.ends;
  for (const value of (spec.rules ?? []).filter((value) => value >= start && value <= stop)) {
    const x = CHART.left + (room * (value - start)) / (stop - start || 1);
    const top = spec.rules.length > 32 ? floor - 16 : CHART.top;
    svg.append(shape("line", { class: "mark", x1: x, x2: x, y1: top, y2: floor }));
  }
  const label = (x, y, anchor, text) => shape("text", { x, y, "text-anchor": anchor }, text);
  svg.append(
    label(CHART.left - 6, CHART.top + 8, "end", most),
    label(CHART.left - 6, floor, "end", least),
    label(CHART.left, floor + 15, "start", start),
    label(CHART.left + room / 2, floor + 15, "middle", spec.across),
    label(CHART.width, floor + 15, "end", stop),
  );
  const exact = highs.includes(Infinity) ? " Grey: ∞, no error." : "";
  const broken = highs.includes(-Infinity) ? " Red: −∞." : "";
  const remark = element("p", { class: "quiet" }, (spec.remark ?? "") + exact + broken);
  return element("figure", {}, element("h3", {}, spec.title), svg, remark);
}

function neighbours(links) {
  const list = element("dl", { class: "neighbours" });
  for (const [title, places] of Object.entries(links)) {
    const buttons = places.map((place) => {
      const button = element("button", { type: "button", class: "link" }, openers.get(place).name);
      button.addEventListener("click", openers.get(place).reveal);
      return button;
    });
    list.append(element("dt", {}, title), element("dd", {}, ...(buttons.length ? buttons : ["no other row"])));
  }
  return list;
}

function panel(detail, columns) {
  const body = element("div", {}, ...detail.charts.map(chart));
  if (detail.table.length) {
    const line = (cells, at) =>
      element("tr", {}, ...cells.map((text, column) => element(at ? "td" : "th", { class: column ? "" : "text" }, text)));
    body.append(element("table", {}, ...detail.table.map(line)));
  }
  if (Object.keys(detail.links).length) body.append(neighbours(detail.links));
  const pairs = Object.entries(detail.facts);
  const facts = element("dl", {}, ...pairs.flatMap(([key, text]) => [element("dt", {}, key), element("dd", {}, text)]));
  const whole = element("div", { class: "panel" }, ...(body.childElementCount ? [body] : []), facts);
  return element("tr", { class: "detail" }, element("td", { colspan: columns }, whole));
}

function sortKey(cell) {
  if (cell.dataset.key) return Number(cell.dataset.key);
  return ["", "-"].includes(cell.textContent) ? null : cell.textContent;
}

function compare(a, b) {
  if (typeof a === "number" && typeof b === "number") return (a > b) - (a < b);
  return collator.compare(a, b);
}

function enliven(table) {
  const body = table.tBodies[0];
  const headers = [...table.tHead.rows[0].cells];
  const all = [...body.rows];
  const words = new Map(all.map((row) => [row, [...row.cells].map((cell) => cell.textContent).join(" ").toLowerCase()]));
  const opened = new Map();
  const filter = element("input", { type: "search", placeholder: "Filter rows", "aria-label": "Filter rows" });
  const status = element("span", { class: "quiet", role: "status" });
  const more = element("button", { type: "button", class: "link" }, "Show all");
  let order = all;
  let limit = FIRST_ROWS;

  function draw() {
    const terms = filter.value.toLowerCase().split(/\s+/);
    const kept = order.filter((row) => terms.every((term) => words.get(row).includes(term)));
    const shown = kept.slice(0, limit);
    body.replaceChildren(...shown.flatMap((row) => (opened.has(row) ? [row, opened.get(row)] : [row])));
    const part = shown.length < all.length ? `${shown.length.toLocaleString("en")} of ` : "";
    const hint = "row" in all[0].dataset ? " Click one to open it, or a header to sort." : "";
    status.textContent = `${part}${all.length.toLocaleString("en")} row${all.length === 1 ? "" : "s"}.${hint}`;
    more.hidden = shown.length === kept.length;
  }

  function toggle(row) {
    if (opened.has(row)) {
      opened.get(row).remove();
      opened.delete(row);
    } else {
      opened.set(row, panel(details[row.dataset.row], headers.length));
      row.after(opened.get(row));
    }
    row.setAttribute("aria-expanded", opened.has(row));
  }

  function reveal(row) {
    if (!row.isConnected) {
      filter.value = "";
      limit = Math.max(limit, order.indexOf(row) + FIRST_ROWS);
      draw();
    }
    if (!opened.has(row)) toggle(row);
    opened.get(row).scrollIntoView({ block: "nearest" });
    row.focus();
  }

  function sortBy(header, column) {
    const sign = header.getAttribute("aria-sort") === "ascending" ? -1 : 1;
    headers.forEach((other) => other.removeAttribute("aria-sort"));
    header.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
    const keyed = all.map((row) => [sortKey(row.cells[column]), row]);
    const known = keyed.filter(([key]) => key !== null).sort(([a], [b]) => sign * compare(a, b));
    order = [...known, ...keyed.filter(([key]) => key === null)].map(([, row]) => row);
    draw();
    table.parentElement.scrollTop = 0;
  }

  headers.forEach((header, column) => header.addEventListener("click", () => sortBy(header, column)));
  filter.addEventListener("input", draw);
  more.addEventListener("click", () => {
    limit = Infinity;
    draw();
  });
  for (const row of all.filter((row) => "row" in row.dataset)) {
    fill(row, { tabindex: 0, "aria-expanded": false }, []);
    openers.set(Number(row.dataset.row), { name: row.querySelector(".name").textContent, reveal: () => reveal(row) });
    row.addEventListener("click", () => getSelection().isCollapsed && toggle(row));
    row.addEventListener("keydown", (event) => event.key === "Enter" && toggle(row));
  }
  if (all.length > FILTER_FROM || table.closest(".main")) {
    table.parentElement.before(element("div", { class: "tools" }, filter, status, more));
  }
  draw();
  table.classList.add("live");
}

for (const table of document.querySelectorAll("main table")) {
  if (table.querySelector("th button") && table.tBodies[0].rows.length) enliven(table);
}
