// What a row shows when it is opened, in the table or beside the graph.
// A row is known by its place in `pageData.rows`.

const placeOfName = new Map(pageData.rows.map((row, place) => [row.name, place]));

function findingsAt(place) {
  return pageData.findings.filter((finding) => finding.rows.includes(place));
}

// Every name by which a search finds a row, beside its own.
function otherNames(place) {
  return pageData.rows[place]?.aliases ?? [];
}

function definitions(pairs, attributes = {}) {
  const items = pairs.flatMap(([term, ...meaning]) => [element("dt", {}, term), element("dd", {}, ...meaning)]);
  return element("dl", attributes, ...items);
}

function trialsTable([headers, ...lines]) {
  const line = (tag, cells) =>
    element("tr", {}, ...cells.map((text, column) => element(tag, { class: column ? "" : "text" }, text)));
  return element("table", {}, line("th", headers), ...lines.map((cells) => line("td", cells)));
}

// `links` are pairs of a title and some links.
function detailPanel(place, links = []) {
  const row = pageData.rows[place];
  const drawn = row.charts.map(chart);
  if (row.table.length) drawn.push(trialsTable(row.table));
  const facts = definitions([...links, ...row.facts], { class: "facts" });
  return element("div", { class: "panel" }, ...(drawn.length ? [element("div", {}, ...drawn)] : []), facts);
}

// The links of a row in the table: to its neighbours, its findings and its node in the graph.
function tableLinks(place) {
  const row = pageData.rows[place];
  const toRows = (places) => (places.length ? places.map((at) => linkTo("row", pageData.rows[at].name)) : ["no other row"]);
  const links = pageData.graph ? [["graph", linkTo("node", row.node ?? row.name, "Show it in the graph")]] : [];
  const toFindings = findingsAt(place).map((finding) => element("a", { href: `#finding-${finding.rank}` }, finding.title));
  if (toFindings.length) links.push(["named by", ...toFindings]);
  return [...links, ...Object.entries(row.links).map(([title, places]) => [title, ...toRows(places)])];
}
