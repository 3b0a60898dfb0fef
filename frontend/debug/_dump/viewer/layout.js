// Lays the members of each open group out in layers, from the top down. An open group is one box to its parent.

const GAP_X = 18;
const GAP_Y = 30;
const PADDING = 12;
const TITLE = 26;
const BOX_HEIGHT = 38;
const ruler = document.createElement("canvas").getContext("2d");
const widths = new Map();
const LONGEST_LABEL = 34;
// An edge across more layers than this is drawn straight, and takes no room in them.
const LONGEST_ROUTE = 24;
const SWEEPS = 4;

function shortened(text) {
  return text.length > LONGEST_LABEL ? `${text.slice(0, LONGEST_LABEL - 1)}…` : text;
}

// The fonts are those of style.css.
function widthOf(text, font) {
  if (!widths.has(font + text)) widths.set(font + text, Object.assign(ruler, { font }).measureText(shortened(text)).width);
  return widths.get(font + text);
}

function rank(group) {
  const slots = new Map(group.members.map((item, index) => [item, { item, index, layer: 0, above: [], below: [] }]));
  const edges = [];
  for (const [from, targets] of group.links) {
    for (const to of targets) edges.push({ from, to, ends: [slots.get(from), slots.get(to)].sort((a, b) => a.index - b.index) });
  }
  // Groups can feed each other, so the order of the program decides which is above.
  edges.sort((a, b) => a.ends[0].index - b.ends[0].index);
  for (const { ends: [a, b] } of edges) b.layer = Math.max(b.layer, a.layer + 1);
  const lowest = new Map();
  const fed = new Set(edges.map(({ ends }) => ends[1]));
  for (const { ends: [a, b] } of edges) if (!fed.has(a)) lowest.set(a, Math.min(lowest.get(a) ?? Infinity, b.layer - 1));
  for (const [slot, layer] of lowest) slot.layer = layer;
  // Members with no edge at all would make one long row.
  const alone = [...slots.values()].filter((slot) => !fed.has(slot) && !lowest.has(slot));
  alone.forEach((slot, index) => (slot.layer = Math.floor(index / Math.max(4, Math.ceil(Math.sqrt(alone.length) / 1.5)))));
  return [[...slots.values()], edges];
}

function route(edges, layers) {
  for (const edge of edges) {
    const [a, b] = edge.ends;
    edge.stops = [a];
    for (let layer = a.layer + 1; layer < b.layer && b.layer - a.layer <= LONGEST_ROUTE; layer++) {
      const stop = { item: { width: 0, height: 0 }, index: a.index, layer, above: [], below: [] };
      layers[layer].push(stop);
      edge.stops.push(stop);
    }
    edge.stops.push(b);
    edge.stops.slice(1).forEach((stop, index) => {
      stop.above.push(edge.stops[index]);
      edge.stops[index].below.push(stop);
    });
  }
}

// Sorts a layer by where its neighbours are, and puts it as near to them as the widths allow.
function settle(layer, side) {
  for (const slot of layer) {
    const others = slot[side];
    slot.wish = others.length ? others.reduce((sum, other) => sum + other.x, 0) / others.length : slot.x;
  }
  layer.sort((a, b) => a.wish - b.wish || a.index - b.index);
  const runs = [];
  let offset = 0;
  layer.forEach((slot, index) => {
    const before = layer[index - 1]?.item;
    if (before) offset += (before.width + slot.item.width) / 2 + (before.width && slot.item.width ? GAP_X : GAP_X / 2);
    slot.offset = offset;
    let run = { slots: [slot], sum: slot.wish - offset };
    while (runs.length && runs.at(-1).sum / runs.at(-1).slots.length > run.sum / run.slots.length) {
      const last = runs.pop();
      run = { slots: last.slots.concat(run.slots), sum: last.sum + run.sum };
    }
    runs.push(run);
  });
  for (const run of runs) for (const slot of run.slots) slot.x = run.sum / run.slots.length + slot.offset;
}

function layOut(item) {
  const mono = 'ui-monospace, "DejaVu Sans Mono", monospace';
  const name = item.members ? widthOf(`+ ${item.name}`, "600 13px system-ui, sans-serif") + 8 : widthOf(item.name, `12px ${mono}`);
  const note = item.open ? 0 : widthOf(item.note, `11px ${item.members ? "system-ui, sans-serif" : mono}`);
  Object.assign(item, { width: Math.max(name, note) + 2 * PADDING, height: BOX_HEIGHT });
  if (!item.open) return;
  item.members.forEach(layOut);
  const [slots, edges] = rank(item);
  const layers = Array.from({ length: slots.reduce((most, slot) => Math.max(most, slot.layer + 1), 0) }, () => []);
  slots.forEach((slot) => layers[slot.layer].push(slot));
  route(edges, layers);
  const all = layers.flat();
  all.forEach((slot) => (slot.x = 0));
  for (let sweep = 0; sweep <= SWEEPS; sweep++) {
    for (const layer of sweep % 2 ? [...layers].reverse() : layers) settle(layer, sweep % 2 ? "below" : "above");
  }
  const left = all.reduce((least, slot) => Math.min(least, slot.x - slot.item.width / 2), Infinity);
  const inner = all.reduce((most, slot) => Math.max(most, slot.x + slot.item.width / 2 - left), 0);
  item.width = Math.max(item.width, inner + 2 * PADDING);
  let y = TITLE;
  for (const layer of layers.filter((each) => each.length)) {
    const height = layer.reduce((most, slot) => Math.max(most, slot.item.height), 0);
    for (const slot of layer) {
      Object.assign(slot, { x: slot.x - left + (item.width - inner) / 2, top: y, bottom: y + height });
      Object.assign(slot.item, { x: slot.x - slot.item.width / 2, y });
    }
    y += height + GAP_Y;
  }
  Object.assign(item, { height: y - GAP_Y + PADDING, edges });
}

function placeOf(item) {
  const place = { x: 0, y: 0 };
  for (let each = item; each.parent; each = each.parent) Object.assign(place, { x: place.x + each.x, y: place.y + each.y });
  return place;
}
