// What the panel beside the graph says. Each function gives its elements.

const WORST_LISTED = 8;
const MOST_LISTED = 50;
const hasTable = Boolean(document.querySelector("tr[data-row]")); // a notebook shows the graph alone

function nodeLink(node) {
  return linkTo("node", node.name, node.db === null ? node.name : `${node.name} (${decibelsOf(node)})`);
}

function findingLink(finding) {
  return linkTo("nodes-of-finding", finding.rank, finding.title);
}

function linkGroup(title, links) {
  if (!links.length) return [];
  const rest = links.length > MOST_LISTED ? [`and ${(links.length - MOST_LISTED).toLocaleString("en")} more`] : [];
  return [element("div", {}, element("h3", {}, title), ...links.slice(0, MOST_LISTED), ...rest)];
}

function worstLinks(nodes) {
  const ranked = nodes.filter((node) => node.db !== null).sort((a, b) => a.db - b.db);
  return ranked.slice(0, WORST_LISTED).map(nodeLink);
}

function aboutGraph(nodes) {
  return [...linkGroup("Findings", pageData.findings.map(findingLink)), ...linkGroup("The worst nodes", worstLinks(nodes))];
}

function aboutItem(item, nodes) {
  const heading = element("h3", { class: "code" }, item.name);
  if (item.members) return [heading, ...linkGroup("Its worst nodes", worstLinks(item.members))];
  return [
    heading,
    ...(hasTable ? [linkTo("row", item.name, "Show its row in the table")] : []),
    ...linkGroup("Named by", findingsAt(item.row).map(findingLink)),
    detailPanel(item.row),
    ...linkGroup("Reads from", item.inputs.map((at) => nodeLink(nodes[at]))),
  ];
}

function aboutFinding(finding, blamed) {
  const paragraph = (text) => element("p", {}, text);
  const onward = [
    element("a", { href: `#finding-${finding.rank}` }, "Show its fixes"),
    linkTo("rows-of-finding", finding.rank, "Show its rows in the table"),
  ];
  return [
    element("h3", {}, finding.title),
    paragraph(finding.evidence),
    ...(hasTable ? [element("div", {}, ...onward)] : finding.fix.map(paragraph)),
    ...linkGroup("Its nodes", blamed.map(nodeLink)),
    ...linkGroup("Not measured, so not in the graph", finding.unmeasured.map(paragraph)),
  ];
}

// A node that was found by the name of a tensor or a fused node says which.
function aboutSearch(hits, terms) {
  const entry = (node) => {
    const isByName = terms.every((term) => `${node.name} ${node.op}`.toLowerCase().includes(term));
    const alias = otherNames(node.row).find((name) => terms.some((term) => name.toLowerCase().includes(term)));
    return element("p", {}, nodeLink(node), isByName ? "" : element("span", { class: "quiet" }, `has ${alias}`));
  };
  return hits.length ? linkGroup(`${hits.length.toLocaleString("en")} found`, hits.map(entry)) : [element("h3", {}, "0 found")];
}
