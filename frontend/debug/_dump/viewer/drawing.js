// Draws a laid-out tree, and moves the view over it. Users' text only ever becomes text nodes.

const $ = (id) => document.getElementById(id);
const view = { x: 0, y: 0, scale: 1 };
const SMALLEST_SCALE = 0.02;
const LARGEST_SCALE = 3;

function drawn(parent, tag, attributes, text) {
  const element = document.createElementNS($("graph").namespaceURI, tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  if (text !== undefined) element.textContent = text;
  return parent.appendChild(element);
}

function drawEdge(parent, edge, isSelected) {
  const [first, ...rest] = edge.stops;
  const start = first.top + first.item.height;
  let [x, y, path] = [first.x, first.bottom, `M${first.x},${start}V${first.bottom}`];
  for (const stop of rest) {
    const middle = (y + stop.top) / 2;
    path += `C${x},${middle} ${stop.x},${middle} ${stop.x},${stop.top}`;
    [x, y] = [stop.x, stop === rest.at(-1) ? stop.top : stop.bottom];
    path += `V${y}`;
  }
  drawn(parent, "path", { d: path, class: isSelected ? "edge selected" : "edge" });
  const head = first.item === edge.from ? `M${x},${y}l-3.5,-7h7z` : `M${first.x},${start}l-3.5,7h7z`;
  drawn(parent, "path", { d: head, class: "arrow" });
}

function drawMembers(parent, group, state) {
  for (const edge of group.edges) drawEdge(parent, edge, edge.from === state.selected || edge.to === state.selected);
  for (const item of group.members) {
    const kinds = {
      [item.members ? "group" : "leaf"]: true,
      open: item.open,
      backward: item.isBackward,
      kernel: item.isKernel,
      control: item.isControl,
      input: item.node?.op === "input",
      free: item.node?.op === "view",
      selected: item === state.selected,
      match: !item.open && state.marked.has(item),
    };
    const classes = ["item", ...Object.keys(kinds).filter((kind) => kinds[kind])].join(" ");
    const box = drawn(parent, "g", { class: classes, transform: `translate(${item.x},${item.y})` });
    const frame = drawn(box, "rect", { width: item.width, height: item.height, rx: item.members ? 8 : 3 });
    frame.item = item;
    drawn(frame, "title", {}, `${item.name}\n${item.note}`);
    const sign = item.members ? (item.open ? "− " : "+ ") : "";
    drawn(box, "text", { x: PADDING, y: 16, class: "name" }, sign + shortened(item.name));
    if (item.open) drawMembers(box, item, state);
    else drawn(box, "text", { x: PADDING, y: 31, class: "note" }, shortened(item.note));
  }
}

function draw(state) {
  const scene = document.createDocumentFragment();
  layOut(state.root);
  drawMembers(scene, state.root, state);
  $("scene").replaceChildren(scene);
}

function moveTo(x, y, scale = view.scale) {
  Object.assign(view, { x, y, scale });
  $("scene").setAttribute("transform", `translate(${x},${y}) scale(${scale})`);
}

// Shows a whole box if that leaves it at least `smallest`, and otherwise its top.
function frame(item, smallest, largest) {
  const { width, height } = $("graph").getBoundingClientRect();
  const scale = Math.min(Math.max(0.96 * Math.min(width / item.width, height / item.height), smallest), largest);
  const { x, y } = placeOf(item);
  moveTo((width - item.width * scale) / 2 - x * scale, Math.max((height - item.height * scale) / 2, 0) - y * scale, scale);
}

function listenToPointer(clicked) {
  let grip = null;
  $("graph").addEventListener("pointerdown", (event) => {
    grip = { x: event.clientX - view.x, y: event.clientY - view.y, event, hasMoved: false };
  });
  addEventListener("pointermove", (event) => {
    if (!grip) return;
    grip.hasMoved ||= Math.hypot(event.clientX - grip.event.clientX, event.clientY - grip.event.clientY) > 4;
    if (grip.hasMoved) moveTo(event.clientX - grip.x, event.clientY - grip.y);
  });
  addEventListener("pointerup", () => {
    const item = grip && !grip.hasMoved && grip.event.target.item;
    grip = null;
    if (item) clicked(item);
  });
  const zoom = (event) => {
    event.preventDefault();
    const { left, top } = $("graph").getBoundingClientRect();
    const [x, y] = [event.clientX - left, event.clientY - top];
    const wanted = view.scale * Math.exp(-event.deltaY * (event.deltaMode ? 0.05 : 0.002));
    const scale = Math.min(Math.max(wanted, SMALLEST_SCALE), LARGEST_SCALE);
    moveTo(x - ((x - view.x) * scale) / view.scale, y - ((y - view.y) * scale) / view.scale, scale);
  };
  $("graph").addEventListener("wheel", zoom, { passive: false });
}
