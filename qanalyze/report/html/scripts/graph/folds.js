// Folding the nodes into blocks, so that a large graph starts with few boxes.
// An item is a node or a block. A block has `children`, which are items, and all its nodes as `members`.

const MOST_CHILDREN = 80; // a scope with more is cut into runs
const LEAST_MEMBERS = 4;

function worstOf(items) {
  return items.reduce((a, b) => ((b.db ?? Infinity) < (a.db ?? Infinity) ? b : a));
}

function block(label, name, children) {
  const members = children.flatMap((child) => child.members ?? [child]);
  const formats = [...new Set(members.map((node) => node.format))];
  const format = formats.filter((each) => each !== "float" || formats.length === 1).join(", ");
  const { db, estimated } = worstOf(members);
  const made = { label, name, children, members, format, db, estimated };
  children.forEach((child) => (child.parent = made));
  return made;
}

function inRuns(items) {
  if (items.length <= MOST_CHILDREN) return items;
  const length = Math.min(Math.ceil(Math.sqrt(items.length)), MOST_CHILDREN);
  const runs = [];
  for (let at = 0; at < items.length; at += length) {
    const part = items.slice(at, at + length);
    const label = `${part[0].label} to ${part.at(-1).label}`;
    runs.push(part.length > 1 ? block(label, label, part) : part[0]);
  }
  return inRuns(runs);
}

// Groups nodes by the part of their names at `depth`. Scopes that differ only in their numbers, such
// as "/layer.0" and "/layer.1", become blocks. Labels leave out the parts before `base`.
function scoped(members, depth, base) {
  const scopes = new Map(); // a node that has no deeper scope is its own key
  for (const node of members) {
    const key = depth < node.parts.length - 1 ? node.parts[depth] : node;
    if (!scopes.has(key)) scopes.set(key, []);
    scopes.get(key).push(node);
  }
  const kind = (key) => key.replace(/\d+/g, "#");
  const counts = new Map();
  for (const key of scopes.keys()) {
    if (!key.parts) counts.set(kind(key), (counts.get(kind(key)) ?? 0) + 1);
  }
  const label = (node, end) => node.parts.slice(base, end).join("").replace(/^[/.]/, "");
  const items = [...scopes].flatMap(([key, inside]) => {
    if (key.parts) return [Object.assign(key, { label: label(key) })];
    if (counts.get(kind(key)) < 2 || inside.length < LEAST_MEMBERS) return scoped(inside, depth + 1, base);
    const name = inside[0].parts.slice(0, depth + 1).join("");
    return [block(label(inside[0], depth + 1), name, inRuns(scoped(inside, depth + 1, depth + 1)))];
  });
  const first = (item) => (item.members?.[0] ?? item).index;
  return items.sort((a, b) => first(a) - first(b));
}

// The blocks around an item, the nearest first.
function around(item) {
  return item.parent ? [item.parent, ...around(item.parent)] : [];
}

// The blocks of a graph, and which of them are open.
class Folds {
  constructor(nodes) {
    for (const node of nodes) node.parts = node.name.split(node.name.includes("/") ? /(?=\/)/ : /(?=\.\D)/);
    this.root = block("", "", inRuns(scoped(nodes, 0, 0)));
    this.open = new Set([this.root]);
    this.byName = new Map(nodes.flatMap(around).map((each) => [each.name, each]));
  }

  visible(item = this.root) {
    return this.open.has(item) ? item.children.flatMap((child) => this.visible(child)) : [item];
  }

  // The box that shows a node: its own, or that of the outermost closed block around it.
  standingFor(node) {
    return around(node).findLast((each) => !this.open.has(each)) ?? node;
  }

  // Opens the blocks around some items. If more than `most` boxes would show, the others close.
  unfold(items, most) {
    const needed = items.flatMap(around);
    needed.forEach((each) => this.open.add(each));
    if (this.visible().length > most) this.open = new Set(needed);
  }

  // Closes a block and those inside it.
  close(closed) {
    const isInside = (each) => each === closed || around(each).includes(closed);
    this.open = new Set([this.root, ...[...this.open].filter((each) => !isInside(each))]);
  }
}
