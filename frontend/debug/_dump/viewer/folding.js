// Turns a stage into a tree: modules and bodies, then kernels or source lines, and at the leaves inputs and nodes.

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

// The leaves of one graph. Those of a body are the `bodies` of its owner's, and `makers` has the leaf of each value.
function leavesOf(graph, makers = new Map(), operands = []) {
  const written = new Map(Object.entries(graph.writes).map(([target, value]) => [value, target]));
  const inputs = graph.inputs.map((value, at) => ({ op: "input", inputs: operands.slice(at, at + 1), outputs: [value], attributes: {}, kernel: null }));
  return [...inputs, ...graph.nodes].map((node, order) => {
    // Operands enter by a body's inputs, and its results leave by the owner.
    const bodies = Object.entries(node.bodies ?? {}).map(([name, body]) => ({ name, body, leaves: leavesOf(body, makers, node.inputs) }));
    const results = bodies.flatMap(({ body }) => [...Object.values(body.writes), ...body.outputs]);
    const taken = [...node.inputs.slice(bodies[0]?.body.inputs.length), ...results];
    const value = node.outputs[0];
    const leaf = { node, graph, order, bodies, sources: [...new Set(taken.map((id) => makers.get(id)))], users: [] };
    for (const inner of bodies.flatMap((body) => body.leaves)) inner.owner = leaf;
    leaf.name = node.op === "input" ? value.name || "input" : node.op + (value?.name ? ` ${value.name}` : "");
    leaf.note = node.outputs.map((output) => output.type).join(", ") || (node.attributes.symbol ?? "");
    const place = node.location;
    leaf.note += value && graph.outputs.includes(value.id) ? " · returned" : "";
    leaf.note += value && written.has(value.id) ? ` · into ${written.get(value.id)}` : "";
    const names = [node.kernel === null ? "" : `kernel ${node.label}`, ...node.outputs.flatMap((each) => [each.id, each.buffer])];
    leaf.words = ["", leaf.name, leaf.note, place?.module, lineOf(place), place?.source, ...names, ""].join("\n").toLowerCase();
    leaf.sources.forEach((source) => source.users.push(leaf));
    node.outputs.forEach((output) => makers.set(output.id, leaf));
    return leaf;
  });
}

// Gives each leaf of one graph the groups that it lies in, less the modules that the graph's `owner` is in.
function assignPaths(leaves, owner) {
  const outer = modulePath(owner?.location);
  const within = (place) => modulePath(place).filter((part, at, path) => !path.slice(0, at + 1).every((each, i) => each === outer[i]));
  const kernels = new Map();
  // Only a run of nodes from one line makes a group, so that it has no other nodes in its middle.
  let run = null;
  for (const leaf of leaves.filter(({ node }) => (node.inputs.length && node.op !== "input") || node.kernel !== null)) {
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
    const [first] = leaf.users;
    const user = first?.graph === leaf.graph ? first : first?.node.op === "input" && first.owner;
    const isSource = node.op === "input" || node.inputs.length === 0;
    leaf.follows = Boolean(user) && node.kernel === null && !node.bodies && (kernels.size > 0 || isSource);
    if (leaf.follows) {
      // What a body takes stays outside its box.
      leaf.path = user.bodies.length ? user.path.slice(0, -1) : user.path;
      leaf.order = user.order - 1e-6;
    } else if (node.bodies) {
      const title = [node.op, node.label ? `kernel ${node.label}` : lineOf(node.location)].filter(Boolean).join(" · ");
      leaf.path = [...within(node.location), `${title}\n${leaf.order}\ncontrol`];
    } else if (node.kernel !== null) {
      const place = kernels.get(node.kernel).location;
      leaf.path = [...within(place), ...(place?.module || !lineOf(place) ? [] : [lineOf(place)]), `kernel ${node.label}`];
    } else {
      const isBusy = lineOf(node.location) && leaf.run?.size >= FEWEST_ON_A_LINE;
      leaf.path = [...within(node.location), ...(isBusy ? [`${lineOf(node.location)}\n${leaf.run.first}`] : [])];
    }
  }
}

// Returns the leaves of a graph and of its bodies in running order, each with its whole path.
function placed(leaves, prefix = [], owner = null) {
  assignPaths(leaves, owner);
  return leaves.sort((a, b) => a.order - b.order).flatMap((leaf) => {
    leaf.path = [...prefix, ...leaf.path];
    const inner = leaf.bodies.flatMap(({ name, leaves }) => placed(leaves, name === "body" ? leaf.path : [...leaf.path, `${name}\nbranch`], leaf.node));
    return [...inner, leaf];
  });
}

// A group whose only member is a group takes that one's members. A line within a module adds nothing to its name.
function collapse(group) {
  while (group.parent && group.members.length === 1 && group.members[0].members && !group.members[0].isControl) {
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
  const kernels = new Set(nodes.filter((node) => node.label && !node.bodies).map((node) => node.label));
  const ops = [...new Set(nodes.map((node) => node.op))].filter((op) => op !== "view");
  group.order = group.members[0]?.order;
  group.links = new Map();
  const count = (number, word) => `${number} ${word}${number === 1 ? "" : "s"}`;
  const isSmall = kernels.size ? group.isKernel : nodes.length <= 8 && ops.length;
  group.note = isSmall ? ops.join(" ") : kernels.size ? count(kernels.size, "kernel") : count(nodes.length, "op");
  const { length, reverse } = group.isControl ? nodes.at(-1).attributes : {};
  if (length) group.note = `${length} trips${reverse === "true" ? " back" : ""} of ${group.note}`;
  if (!group.isControl && /:\d+$/.test(group.name) && nodes[0].location?.source) group.note = nodes[0].location.source;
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
    const isDetail = group.isKernel || group.name === "optimizer" || (!group.isControl && /:\d+$/.test(group.name));
    const fits = group.parent?.open && !isDetail && boxes + group.members.length - 1 <= FIRST_BOXES;
    group.open = group === root || isAlone || fits;
    if (group.open && group !== root) boxes += group.members.length - 1;
    for (const member of group.members) if (member.members) waiting.push(member);
  }
}

function treeOf(stage) {
  const leaves = placed(leavesOf(stage));
  leaves.forEach((leaf, order) => (leaf.order = order));
  const root = { name: "", members: [], groups: new Map(), depth: 0 };
  for (const leaf of leaves) {
    let group = root;
    for (const key of leaf.path) {
      if (!group.groups.has(key)) {
        const [name] = key.split("\n");
        const isBackward = leaf.path[0] === "backward";
        const inner = { name, members: [], groups: new Map(), parent: group, isBackward, isKernel: /^kernel [\w.]*\d$/.test(name), isControl: key.endsWith("\ncontrol") };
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
