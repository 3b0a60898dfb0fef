// Turns a stage into a tree: modules, then kernels or source lines, and at the leaves inputs and nodes.

const FEWEST_ON_A_LINE = 4;
const FIRST_BOXES = 16;
const HEAVY_OPS = new Set(["contract", "decoding_contract", "attend", "attend_gradient"]);

function lineOf(place) {
  return place?.file ? `${place.file.split(/[\\/]/).pop()}:${place.line}` : "";
}

function modulePath(place) {
  const parts = place?.module ? place.module.split(".") : [];
  return place?.gradient_of ? ["backward", ...parts] : parts;
}

function leavesOf(stage) {
  const makers = new Map();
  const written = new Map(Object.entries(stage.writes).map(([target, value]) => [value, target]));
  const inputs = stage.inputs.map((value) => ({ op: "input", inputs: [], outputs: [value], attributes: {}, kernel: null }));
  const leaves = [...inputs, ...stage.nodes].map((node, order) => {
    const value = node.outputs[0];
    const leaf = { node, order, sources: [...new Set(node.inputs.map((id) => makers.get(id)))], users: [] };
    leaf.name = node.op === "input" ? value.name || "input" : node.op + (value?.name ? ` ${value.name}` : "");
    leaf.note = node.outputs.map((output) => output.type).join(", ");
    const place = node.location;
    leaf.note += value && stage.outputs.includes(value.id) ? " · returned" : "";
    leaf.note += value && written.has(value.id) ? ` · into ${written.get(value.id)}` : "";
    const names = [node.kernel === null ? "" : `kernel ${node.kernel}`, ...node.outputs.flatMap((each) => [each.id, each.buffer])];
    leaf.words = ["", leaf.name, leaf.note, place?.module, lineOf(place), place?.source, ...names, ""].join("\n").toLowerCase();
    leaf.sources.forEach((source) => source.users.push(leaf));
    node.outputs.forEach((output) => makers.set(output.id, leaf));
    return leaf;
  });
  return leaves;
}

function assignPaths(leaves) {
  const kernels = new Map();
  // Only a run of nodes from one line makes a group, so that it has no other nodes in its middle.
  let run = null;
  for (const leaf of leaves.filter(({ node }) => node.inputs.length || node.kernel !== null)) {
    const { node } = leaf;
    const key = [...modulePath(node.location), lineOf(node.location)].join("\n");
    run = leaf.run = run?.key === key ? run : { key, size: 0, first: leaf.order };
    run.size++;
    // A kernel goes where its product belongs, or else its last node.
    if (node.kernel !== null && !HEAVY_OPS.has(kernels.get(node.kernel)?.op)) kernels.set(node.kernel, node);
  }
  // Backwards, so that inputs, constants and, once there are kernels, views can join their first user.
  for (const leaf of [...leaves].reverse()) {
    const { node } = leaf;
    leaf.follows = leaf.users.length > 0 && node.kernel === null && (kernels.size > 0 || node.inputs.length === 0);
    if (leaf.follows) {
      leaf.path = leaf.users[0].path;
      leaf.order = leaf.users[0].order - 1e-6;
    } else if (node.kernel !== null) {
      const place = kernels.get(node.kernel).location;
      leaf.path = [...modulePath(place), ...(place?.module || !lineOf(place) ? [] : [lineOf(place)]), `kernel ${node.kernel}`];
    } else {
      const isBusy = lineOf(node.location) && leaf.run?.size >= FEWEST_ON_A_LINE;
      leaf.path = [...modulePath(node.location), ...(isBusy ? [`${lineOf(node.location)}\n${leaf.run.first}`] : [])];
    }
  }
}

// A group whose only member is a group takes that one's members. A line within a module adds nothing to its name.
function collapse(group) {
  while (group.parent && group.members.length === 1 && group.members[0].members) {
    const [only] = group.members;
    if (only.isKernel) group.name += ` · ${only.name}`;
    else if (!/:\d+$/.test(only.name)) group.name += `.${only.name}`;
    Object.assign(group, { members: only.members, isKernel: only.isKernel });
  }
  for (const member of group.members) {
    Object.assign(member, { parent: group, depth: group.depth + 1 });
    if (member.members) collapse(member);
  }
}

function describe(group) {
  group.members.filter((member) => member.members).forEach(describe);
  group.members.sort((a, b) => a.order - b.order);
  group.leaves = group.members.flatMap((member) => member.leaves || [member]);
  const nodes = group.leaves.filter((leaf) => !leaf.follows).map((leaf) => leaf.node);
  const kernels = new Set(nodes.map((node) => node.kernel).filter((kernel) => kernel !== null));
  const ops = [...new Set(nodes.map((node) => node.op))].filter((op) => op !== "view");
  group.order = group.members[0]?.order;
  group.links = new Map();
  const count = (number, word) => `${number} ${word}${number === 1 ? "" : "s"}`;
  const isSmall = kernels.size ? group.isKernel : nodes.length <= 8 && ops.length;
  group.note = isSmall ? ops.join(" ") : kernels.size ? count(kernels.size, "kernel") : count(nodes.length, "op");
  if (/:\d+$/.test(group.name) && nodes[0].location?.source) group.note = nodes[0].location.source;
}

// Each edge is drawn between the two members of the innermost group that holds both its ends.
function liftEdges(leaves) {
  for (const leaf of leaves) {
    for (const source of leaf.sources) {
      let [a, b] = [source, leaf];
      while (a.parent !== b.parent) a.depth > b.depth ? (a = a.parent) : (b = b.parent);
      // A weight is read all over a step, and would tie every box to every other.
      if (source.follows && !source.sources.length && a !== source) continue;
      if (!a.parent.links.has(a)) a.parent.links.set(a, new Set());
      a.parent.links.get(a).add(b);
    }
  }
}

function foldToStart(root) {
  let boxes = root.members.length;
  const waiting = [root];
  for (const group of waiting) {
    const isAlone = group.parent?.open && group.parent.members.length === 1;
    const isDetail = group.isKernel || group.name === "optimizer" || /:\d+$/.test(group.name);
    const fits = group.parent?.open && !isDetail && boxes + group.members.length - 1 <= FIRST_BOXES;
    group.open = group === root || isAlone || fits;
    if (group.open && group !== root) boxes += group.members.length - 1;
    for (const member of group.members) if (member.members) waiting.push(member);
  }
}

function treeOf(stage) {
  const leaves = leavesOf(stage);
  assignPaths(leaves);
  const root = { name: "", members: [], groups: new Map(), depth: 0 };
  for (const leaf of leaves) {
    let group = root;
    for (const key of leaf.path) {
      if (!group.groups.has(key)) {
        const [name] = key.split("\n");
        const isBackward = leaf.path[0] === "backward";
        const inner = { name, members: [], groups: new Map(), parent: group, isBackward, isKernel: /^kernel \d+$/.test(name) };
        group.groups.set(key, inner);
        group.members.push(inner);
      }
      group = group.groups.get(key);
    }
    group.members.push(leaf);
  }
  collapse(root);
  describe(root);
  liftEdges(leaves);
  foldToStart(root);
  return root;
}
