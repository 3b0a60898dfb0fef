// The details of a node, and the chart of the arena.

const program = JSON.parse($("data").textContent);
const stages = new Map(program.stages.map((stage) => [stage.stage, stage]));
const MOST_NEIGHBOURS = 24;
const UNBOUNDED = 2 ** 40;

function added(parent, tag, text) {
  const element = parent.appendChild(document.createElement(tag));
  element.textContent = text;
  return element;
}

function bytes(count) {
  if (count < 1024) return `${count} B`;
  return count < 2 ** 20 ? `${(count / 1024).toFixed(1)} KiB` : `${(count / 2 ** 20).toFixed(1)} MiB`;
}

function rangeOf(symbol) {
  const range = symbol.max < UNBOUNDED ? `from ${symbol.min} to ${symbol.max}` : `${symbol.min} or more`;
  return `${symbol.name}: ${range}, ${symbol.from_data ? "from data, guessed as" : "traced at"} ${symbol.hint}`;
}

function functionText(stage, symbol) {
  const patterns = {
    loops: `^${symbol}\\([^]*?\\n(?=\\n)`,
    llvm: `^define [^@]*@${symbol}\\([^]*?^}`,
    asm: `^${symbol}:[^]*?(?=^\\.Lfunc_end)`,
    ptx: `^// ${symbol}\\.ptx[^]*?(?=^// end$)`,
  };
  const text = stages.get(stage).text.match(new RegExp(patterns[stage], "m"))?.[0] ?? "";
  const helpers = new Set([...text.matchAll(/\bcall\w* *\s(?:void @)?([a-z_]+\d+)\b|\bbl\s+([a-z_]+\d+)\b/g)].map((m) => m[1] || m[2]));
  return [text, ...[...helpers].map((helper) => functionText(stage, helper))].join("\n");
}

// The kernels of the final plan that compute a node. Earlier stages are matched by where their nodes come from.
function kernelsOf(stage, { node, graph }) {
  if (node.kernel !== null && ["alias", "memory"].includes(stage.stage)) return [node.label];
  if (node.kernel !== null && stage.stage === "fuse") {
    // The plan has the same kernels in the same order, with copies of its own between them.
    const reasons = new Set([undefined, ...graph.nodes.map((other) => other.attributes.why)]);
    const { nodes } = graphsOf(stages.get("memory"))[graphsOf(stage).indexOf(graph)];
    return [[...new Set(nodes.filter((other) => other.label && reasons.has(other.attributes.why)).map((other) => other.label))][node.kernel]];
  }
  const planned = allNodes(stages.get("memory")).filter((other) => other.kernel !== null);
  const key = (each) => JSON.stringify(each.location);
  const alike = node.location ? planned.filter((other) => key(other) === key(node)) : [];
  const isProduct = /matmul|conv|attention/.test(node.op);
  const closest = alike.filter((other) => other.op === node.op || (isProduct && HEAVY_OPS.has(other.op)));
  return [...new Set((closest.length ? closest : alike).map((other) => other.label))];
}

function showCode(panel, kernel) {
  panel.replaceChildren();
  for (const stage of ["loops", "llvm", "asm", "ptx"].filter((name) => stages.has(name))) {
    const section = added(panel, "details", "");
    section.open = stage === "loops";
    added(section, "summary", `Kernel ${kernel}: ${stage}`);
    added(section, "pre", functionText(stage, program.symbols[kernel]));
  }
}

function showDetails(stage, leaf, select) {
  const panel = $("details");
  const section = (title, text) => text && (added(panel, "h3", title), added(panel, "pre", text));
  panel.replaceChildren();
  if (!leaf) {
    added(panel, "h2", stage.stage);
    if (stage.nodes) added(panel, "p", `${stage.inputs.length} inputs and ${allNodes(stage).length} nodes.`);
    if (stage.symbols?.length) section("Symbolic sizes", stage.symbols.map(rangeOf).join("\n"));
    if (stage.nodes) added(panel, "p", "Click a box to open or close it, and a node for its source and code. Drag to pan, and scroll to zoom.");
    return;
  }
  const { node } = leaf;
  const place = node.location;
  added(panel, "h2", leaf.name);
  section(place?.gradient_of ? `Source of the ${place.gradient_of} whose gradient this is` : "Source", place?.file && `${place.file}:${place.line}\n${place.source}`);
  section("Module", place?.module);
  const buffers = new Map(stage.buffers.map((buffer) => [buffer.id, buffer]));
  const results = node.outputs.map((value) => {
    const buffer = buffers.get(value.buffer);
    const where = buffer ? ` in ${buffer.id} (${buffer.role}${buffer.offset === null ? "" : ` at ${buffer.offset}`})` : "";
    return `${value.id}: ${value.type}${where}`;
  });
  const operands = [...node.inputs, ...Object.entries(node.attributes).map(([key, value]) => `${key}=${value}`)];
  section("Node", node.op === "input" ? results.join() : [results.join(", "), `${node.op}(${operands.join(", ")})`].filter(Boolean).join(" = "));
  for (const [title, others] of [["Operands", leaf.sources], ["Used by", leaf.users]]) {
    if (others.length) added(panel, "h3", others.length > MOST_NEIGHBOURS ? `${title} (${MOST_NEIGHBOURS} of ${others.length})` : title);
    for (const other of others.slice(0, MOST_NEIGHBOURS)) added(panel, "button", other.name).onclick = () => select(other);
  }
  // A branch, a loop and the definition of a size have no code of their own.
  const kernels = kernelsOf(stage, leaf).filter((kernel) => kernel in program.symbols);
  if (kernels.length > 1) added(panel, "h3", "Kernels made from this line");
  const choices = added(panel, "div", "");
  const code = added(panel, "div", "");
  if (kernels.length > 1) for (const kernel of kernels) added(choices, "button", kernel).onclick = () => showCode(code, kernel);
  if (kernels.length) showCode(code, kernels[0]);
}

// Time runs to the right, and offsets upward.
function drawArena(select) {
  const stage = stages.get("memory");
  const bars = [];
  const { end, top } = chart(stage, new Map(stage.buffers.map((buffer) => [buffer.id, buffer])), bars);
  const hints = stage.symbols.map((symbol) => `${symbol.name} = ${symbol.hint}`).join(", ");
  $("arena-title").textContent = `The arena${hints && ` at ${hints}`}: ${bytes(top)} upward, over ${Object.keys(program.symbols).length} kernels from left to right. Orange is made by the backward pass.`;
  $("arena").setAttribute("viewBox", `0 0 ${Math.max(end, 1)} 1000`);
  for (const { buffer, node, span, start, end, bottom } of bars.filter(({ buffer }) => buffer.bytes)) {
    const [y, height] = [1000 - (1000 * (bottom + buffer.bytes)) / top, (1000 * buffer.bytes) / top];
    const bar = drawn($("arena"), "rect", { x: start, width: end - start, y, height, class: node.location?.gradient_of ? "backward" : "" });
    const { type } = node.outputs.find((value) => value.buffer === buffer.id);
    drawn(bar, "title", {}, `${node.op} ${type}, ${buffer.symbolic_bytes ? `${buffer.symbolic_bytes} bytes` : bytes(buffer.bytes)}, ${span}\n${lineOf(node.location)} ${node.location?.module ?? ""}`);
    bar.onclick = () => select(node);
  }
}
