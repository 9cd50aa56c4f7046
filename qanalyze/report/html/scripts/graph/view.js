// The graph view: which boxes show, which are marked, and what clicks and keys do.

const MOST_BOXES = 400;
const LEGIBLE_SCALE = 0.7;
const NEAR_STEPS = 40; // nodes further apart than this never fit one frame in the whole graph
const MOST_LAYERED = 40;
const GRAPH_KEYS = "Arrows move, Enter opens a block, Backspace closes it, and + and − zoom.";

class GraphView {
  constructor(section, { nodes, measure }) {
    this.section = section;
    this.nodes = nodes.map((node, index) => ({ ...node, index, name: pageData.rows[node.row].name }));
    this.nodeAt = new Map(this.nodes.map((node) => [node.name, node]));
    this.folds = new Folds(this.nodes);
    this.worst = worstOf(this.nodes);
    this.boxes = new Map(); // for each item that shows, its element
    this.marked = [];
    this.current = null;
    this.isWhole = true; // false while only a finding's nodes show
    this.addElements(measure);
    this.viewport = new Viewport(this.svg, this.plane);
    this.reset();
  }

  addElements(measure) {
    this.plane = shape("g");
    const attributes = { class: "canvas", tabindex: 0, role: "application", "aria-label": `Graph. ${GRAPH_KEYS}` };
    this.svg = shape("svg", attributes, this.plane);
    this.svg.addEventListener("keydown", (event) => this.onKey(event));
    this.bar = element("div", { class: "bar" });
    this.side = element("aside", { "aria-live": "polite" });
    this.search = searchBox("Find a node or a tensor");
    this.search.addEventListener("input", () => this.find());
    this.search.addEventListener("keydown", (event) => {
      const best = event.key === "Enter" && this.find();
      if (!best) return;
      event.preventDefault();
      goTo(addressOf("node", best.name));
    });
    const tools = [
      button("−", () => this.viewport.zoom(0.8), { "aria-label": "Zoom out" }),
      button("+", () => this.viewport.zoom(1.25), { "aria-label": "Zoom in" }),
      button("Fit", () => this.fit()),
      button("Close all blocks", () => goTo("#graph")),
    ];
    const help = `A dashed box is in float. Drag to pan, and pinch to zoom. ${GRAPH_KEYS}`;
    this.section.append(
      element("div", { class: "tools" }, this.search, ...tools),
      element("div", { class: "views" }, element("div", { class: "frame" }, this.bar, this.svg), this.side),
      element("p", { class: "quiet caption" }, ...legendFor(this.nodes, measure), help),
    );
  }

  addPlaces() {
    const add = (kind, show) =>
      placeKinds.set(kind, (name) => {
        show(name);
        this.section.scrollIntoView({ block: "nearest" });
        this.svg.focus({ preventScroll: true });
      });
    add("graph", () => this.reset());
    add("node", (name) => this.nodeAt.has(name) && this.select(this.nodeAt.get(name)));
    add("block", (name) => this.folds.byName.has(name) && this.select(this.folds.byName.get(name)));
    add("nodes-of-finding", (rank) => pageData.findings[rank - 1] && this.showFinding(pageData.findings[rank - 1]));
    homeActions.push(() => this.reset());
  }

  // Drawing

  draw({ items, edges }, isWhole) {
    this.isWhole = isWhole;
    this.boxes = new Map(items.map((item) => [item, boxFor(item, isWhole ? item.label : item.name, this.worst.db)]));
    this.boxes.forEach((box, item) => box.addEventListener("click", () => this.visit(item)));
    this.plane.replaceChildren(...edges.map(edgeFor), ...this.boxes.values());
    this.restyle();
  }

  // The layout takes time, so it is kept while the same boxes show.
  drawWhole() {
    const items = this.folds.visible();
    const isDrawn = this.isWhole && items.length === this.boxes.size && items.every((item) => this.boxes.has(item));
    if (!isDrawn) this.draw(wholeLayout(this.nodes, this.folds), true);
    const open = [...this.folds.open].filter((each) => each !== this.folds.root).reverse();
    const closer = (each) => button(`✕ ${each.name}`, () => this.close(each), { "aria-label": `Close ${each.name}` });
    const hint = this.folds.byName.size > 1 ? "Click a block (▸) to open it." : "Click a node for its figures.";
    this.bar.replaceChildren(open.length ? "Open blocks:" : hint, ...open.map(closer));
  }

  restyle() {
    const lit = new Set(this.marked.map((node) => (this.isWhole ? this.folds.standingFor(node) : node)));
    this.boxes.forEach((box, item) => {
      box.classList.toggle("marked", lit.has(item));
      box.classList.toggle("current", item === this.current);
    });
  }

  tell(elements) {
    this.side.replaceChildren(...elements);
    this.side.scrollTop = 0;
  }

  get bounds() {
    return boundsOf([...this.boxes.keys()]);
  }

  fit() {
    this.viewport.fit(this.bounds);
  }

  isLegible(items) {
    return this.viewport.scaleFor(boundsOf(items)) >= LEGIBLE_SCALE;
  }

  focusOn(item) {
    this.current = item;
    this.viewport.centre(item, Math.max(this.viewport.scale, 0.8));
    this.viewport.fill(this.bounds);
    this.restyle();
  }

  // Places

  reset() {
    Object.assign(this, { current: null, marked: [] });
    this.search.value = "";
    this.folds.close(this.folds.root);
    this.drawWhole();
    this.restyle();
    this.fit();
    if (this.viewport.scale < LEGIBLE_SCALE) this.focusOn(this.folds.standingFor(this.worst));
    this.tell(aboutGraph(this.nodes));
  }

  visit(item) {
    goTo(addressOf(item.members ? "block" : "node", item.name));
  }

  // Shows a node in the whole graph, or opens a block.
  select(item) {
    const target = item.members ? item.children[0] : item;
    this.folds.unfold([target], MOST_BOXES);
    if (target.members) this.folds.close(target);
    this.drawWhole();
    this.focusOn(target);
    this.tell(aboutItem(item, this.nodes));
  }

  close(closed) {
    this.folds.close(closed);
    this.drawWhole();
    this.focusOn(closed);
    this.tell(aboutItem(closed, this.nodes));
    remember("#graph", { replace: true });
    this.svg.focus({ preventScroll: true });
  }

  // Brings all of a finding's nodes into view: in their places if they are near each other, and
  // otherwise without the nodes between them.
  showFinding(finding) {
    const blamed = finding.rows.map((row) => this.nodeAt.get(pageData.rows[row].name)).filter(Boolean);
    Object.assign(this, { current: null, marked: blamed });
    this.tell(aboutFinding(finding, blamed));
    if (!blamed.length) return;
    const steps = blamed.map((node) => node.index);
    const areNear = Math.max(...steps) - Math.min(...steps) <= NEAR_STEPS;
    if (areNear) {
      this.folds.unfold(blamed, MOST_BOXES);
      this.drawWhole();
    }
    if (!areNear || !this.isLegible(blamed)) this.drawAlone(blamed);
    this.viewport.fit(boundsOf(blamed));
    this.viewport.fill(this.bounds);
    this.restyle();
  }

  drawAlone(chosen) {
    let layout = chosen.length <= MOST_LAYERED ? chosenLayout(this.nodes, chosen) : null;
    let remark = ". A dashed line passes through other nodes";
    if (!layout || !this.isLegible(chosen)) {
      layout = gridLayout(chosen, this.svg.clientWidth / this.svg.clientHeight);
      remark = ", in the graph's order";
    }
    this.draw(layout, false);
    this.bar.replaceChildren(`The finding's ${plural(chosen.length, "node")}${remark}. Click one to see it in place.`);
  }

  // Marks the nodes that have every word typed, and gives the best of them.
  find() {
    const terms = searchTerms(this.search);
    const names = (node) => [node.name, ...otherNames(node.row)].map((name) => name.toLowerCase());
    const hasAll = (text) => terms.every((term) => text.includes(term));
    this.marked = terms.length ? this.nodes.filter((node) => hasAll([node.op.toLowerCase(), ...names(node)].join(" "))) : [];
    if (!this.isWhole) {
      this.drawWhole();
      this.fit();
    }
    this.restyle();
    this.tell(terms.length ? aboutSearch(this.marked, terms) : aboutGraph(this.nodes));
    const typed = terms.join(" ");
    const named = this.marked.find((node) => node.name.toLowerCase() === typed);
    return named ?? this.marked.find((node) => names(node).includes(typed)) ?? this.marked[0];
  }

  // Keys

  // Moves to the nearest box in a direction.
  step(dx, dy) {
    const items = [...this.boxes.keys()];
    const from = this.current ?? items[0];
    const along = (item) => (item.x - from.x) * dx + (item.y - from.y) * dy;
    const aside = (item) => 0.1 * Math.abs((item.x - from.x) * dy) + 5 * Math.abs((item.y - from.y) * dx);
    const ahead = items.filter((item) => along(item) > 0);
    const next = ahead.sort((a, b) => along(a) + aside(a) - along(b) - aside(b))[0] ?? from;
    this.focusOn(next);
    this.tell(aboutItem(next, this.nodes));
    if (this.isWhole && !next.members) remember(addressOf("node", next.name), { replace: true });
  }

  onKey(event) {
    const parent = this.current?.parent;
    const actions = {
      ArrowUp: () => this.step(0, -1),
      ArrowDown: () => this.step(0, 1),
      ArrowLeft: () => this.step(-1, 0),
      ArrowRight: () => this.step(1, 0),
      Enter: () => this.current && this.visit(this.current),
      Backspace: () => parent && parent !== this.folds.root && this.close(parent),
      "+": () => this.viewport.zoom(1.25),
      "=": () => this.viewport.zoom(1.25),
      "-": () => this.viewport.zoom(0.8),
      0: () => this.fit(),
    };
    if (!(event.key in actions) || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    actions[event.key]();
  }
}
