// The bodies of branches and loops, each of which is a graph within a node.

// A graph, and then its bodies at any depth. The stages from `fuse` on have the same ones in the same order.
function graphsOf(graph) {
  return [graph, ...graph.nodes.flatMap((node) => Object.values(node.bodies ?? {}).flatMap(graphsOf))];
}

function allNodes(graph) {
  return graphsOf(graph).flatMap((each) => each.nodes);
}

// Gives each kernel of a planned graph its columns in the chart, from `start` on, and each temporary its place there.
// A branch or a loop is as wide as its bodies, whose temporaries lie above its owner's. Returns the extent.
function chart(graph, buffers, bars, start = 0, floor = 0) {
  const own = new Map();
  for (const node of graph.nodes) {
    for (const { buffer } of node.outputs) if (buffers.get(buffer)?.kernels && !own.has(buffer)) own.set(buffer, node);
  }
  // Offsets start again in each segment, of which a size from data has its own.
  const heights = [];
  for (const id of own.keys()) {
    const { segment, offset, bytes } = buffers.get(id);
    heights[segment] = Math.max(heights[segment] ?? 0, offset + bytes);
  }
  const floorOf = (segment) => heights.slice(0, segment).reduce((sum, height) => sum + height, floor);
  const kernels = [...new Map(graph.nodes.filter((node) => node.kernel !== null).map((node) => [node.kernel, node])).values()];
  const starts = [start];
  let top = floorOf(heights.length);
  for (const node of kernels) {
    let end = starts.at(-1);
    for (const body of Object.values(node.bodies ?? {})) {
      const inner = chart(body, buffers, bars, end, floorOf(heights.length));
      [end, top] = [inner.end, Math.max(top, inner.top)];
    }
    starts.push(Math.max(end, starts.at(-1) + 1));
  }
  for (const [id, node] of own) {
    const buffer = buffers.get(id);
    const [first, last] = buffer.kernels;
    const span = `kernels ${kernels[first].label} to ${kernels[last].label}`;
    bars.push({ buffer, node, span, start: starts[first], end: starts[last + 1], bottom: floorOf(buffer.segment) + buffer.offset });
  }
  return { end: starts.at(-1), top };
}
