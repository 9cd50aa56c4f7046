// Where the boxes go. A layout sets `x` and `y` of each item, and gives the items and their edges.

const BOX = { width: 210, height: 38 };
const BOX_GAP = 18;

// In layers, by dagre. `links` are objects with the items `from` and `to`.
function layered(items, links) {
  const ids = new Map(items.map((item, at) => [item, `n${at}`]));
  const settings = { ranksep: BOX_GAP, nodesep: BOX_GAP, edgesep: 8, ranker: "tight-tree" };
  const graph = new dagre.graphlib.Graph().setGraph(settings);
  ids.forEach((id) => graph.setNode(id, { ...BOX }));
  for (const { from, to, isIndirect } of links) graph.setEdge(ids.get(from), ids.get(to), { isIndirect });
  dagre.layout(graph);
  ids.forEach((id, item) => Object.assign(item, { x: graph.node(id).x, y: graph.node(id).y }));
  return { items, edges: graph.edges().map((edge) => graph.edge(edge)) };
}

// The whole graph, with each closed block as one box.
function wholeLayout(nodes, folds) {
  const standing = nodes.map((node) => folds.standingFor(node));
  const links = nodes.flatMap((node) => node.inputs.map((at) => ({ from: standing[at], to: standing[node.index] })));
  return layered(folds.visible(), links.filter(({ from, to }) => from !== to));
}

// Only some nodes. Each is linked to the nearest of them upstream, even through nodes left out.
function chosenLayout(nodes, chosen) {
  const isChosen = new Set(chosen);
  const nearest = []; // for each node, the chosen ones that reach it through no other chosen one
  for (const node of nodes) {
    const sources = node.inputs.flatMap((at) => (isChosen.has(nodes[at]) ? [nodes[at]] : (nearest[at] ?? [])));
    nearest.push([...new Set(sources)]);
  }
  // Residual connections would link each node to all the later ones, so an indirect link is left
  // out if other links already lead the same way.
  const upstream = new Map();
  const links = [];
  for (const to of chosen.toSorted((a, b) => a.index - b.index)) {
    const further = new Set(nearest[to.index].flatMap((from) => upstream.get(from)));
    upstream.set(to, [...new Set([...nearest[to.index], ...further])]);
    for (const from of nearest[to.index]) {
      const isIndirect = !to.inputs.includes(from.index);
      if (!isIndirect || !further.has(from)) links.push({ from, to, isIndirect });
    }
  }
  return layered(chosen, links);
}

// Some nodes in columns without edges, which packs the most into a frame of this width over height.
function gridLayout(chosen, aspect) {
  const [width, height] = [BOX.width + BOX_GAP, BOX.height + BOX_GAP];
  const columns = Math.max(Math.round(Math.sqrt((chosen.length * aspect * height) / width)), 1);
  const rows = Math.ceil(chosen.length / columns);
  const items = chosen.toSorted((a, b) => a.index - b.index);
  items.forEach((item, at) => Object.assign(item, { x: Math.floor(at / rows) * width, y: (at % rows) * height }));
  return { items, edges: [] };
}

// The rectangle around some boxes.
function boundsOf(items) {
  const [xs, ys] = [items.map((item) => item.x), items.map((item) => item.y)];
  const [left, right, top, bottom] = [Math.min(...xs), Math.max(...xs), Math.min(...ys), Math.max(...ys)];
  return { x: (left + right) / 2, y: (top + bottom) / 2, width: right - left + BOX.width, height: bottom - top + BOX.height };
}
