// Dotted names as a tree that folds. A node's id is its whole name.

/** Unless the user says otherwise, levels are unfolded while the tree stays about this long. */
const COMFORTABLE_ROWS = 80;

/** Children keep the order in which `names` first mention them. `sources` are the positions of the names at and below a node. */
export function buildTree(names) {
  const root = { id: "", children: new Map(), sources: [], own: null };
  names.forEach((name, source) => {
    let node = root;
    // Only the first levels fold, so that no name can make the tree deep.
    const parts = name.split(/(?=[.:/])/);
    for (const part of [...parts.slice(0, 16), parts.slice(16).join("")].filter((each, i) => each || !i)) {
      if (!node.children.has(part)) node.children.set(part, { id: node.id + part, children: new Map(), sources: [], own: null });
      node = node.children.get(part);
      node.sources.push(source);
    }
    node.own = source;
  });
  return arranged(root);
}

/**
 * A node that has one child and no row of its own says nothing, and is skipped. A node's own row becomes one of its
 * children, so that it stands where it ran: a block's output after its layers', and its gradient before theirs.
 */
function arranged(node) {
  const children = [...node.children.values()].map((child) => {
    while (child.own === null && child.children.size === 1) [child] = child.children.values();
    return arranged(child);
  });
  if (children.length && node.own !== null) children.push({ id: node.id, children: [], sources: [node.own] });
  return { id: node.id, sources: node.sources, children: children.sort((a, b) => a.sources[0] - b.sources[0]) };
}

function comfortableDepth(tree) {
  let [level, rows, depth] = [tree.children, tree.children.length, 0];
  while ((level = level.flatMap((node) => node.children)).length) {
    rows += level.length;
    if (rows > COMFORTABLE_ROWS && rows - level.length >= 8) break;
    depth++;
  }
  return depth;
}

/** `folds` maps ids to the user's choice, true for open. A folded node stands for all below it. */
export function visibleRows(tree, folds, isAllOpen) {
  const depthOpen = isAllOpen ? Infinity : comfortableDepth(tree);
  const rows = [];
  const visit = (parent, depth) => {
    for (const node of parent.children) {
      const isOpen = node.children.length ? (folds.get(node.id) ?? depth < depthOpen) : null;
      const label = depth ? labelOf(node, parent) : node.id;
      rows.push({ id: node.id, label, depth, isOpen, below: node.sources, sources: isOpen ? [] : node.sources });
      if (isOpen) visit(node, depth + 1);
    }
  };
  visit(tree, 0);
  return rows;
}

function labelOf(node, parent) {
  const rest = node.id.slice(parent.id.length);
  // A bare number tells nothing once its parent has scrolled out of sight.
  return /^\.\d+(\.|$)/.test(rest) ? parent.id.split(".").at(-1) + rest : rest.replace(/^[./]/, "") || "(itself)";
}

export function unfoldTo(name, folds) {
  folds.set(name, true);
  for (const match of name.matchAll(/[.:/]/g)) folds.set(name.slice(0, match.index), true);
}
