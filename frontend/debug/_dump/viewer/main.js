// What is shown, and what the controls do.

const state = { stage: null, root: null, selected: null, matches: [], position: -1, marked: new Set() };
const trees = new Map();
const READABLE = 0.55;

function select(leaf) {
  state.selected = leaf;
  showDetails(state.stage, leaf, reveal);
  draw(state);
}

function reveal(leaf) {
  for (let group = leaf.parent; group; group = group.parent) group.open = true;
  select(leaf);
  const scale = Math.max(view.scale, 0.9);
  frame(leaf, scale, scale);
}

function clicked(item) {
  if (!item.members) return select(item);
  // The top of the box stays where it was clicked.
  const anchor = () => ({ x: placeOf(item).x + item.width / 2, y: placeOf(item).y });
  const before = anchor();
  item.open = !item.open;
  draw(state);
  moveTo(view.x + (before.x - anchor().x) * view.scale, view.y + (before.y - anchor().y) * view.scale);
}

// In a graph the matches are leaves, and in code they are offsets.
function search() {
  const query = $("search").value.trim().toLowerCase();
  Object.assign(state, { matches: [], position: -1, marked: new Set() });
  // The number of a kernel, a value or a buffer is no part of a longer one.
  const word = /^(kernel [\w.]*|%|b)\d+$/.test(query) ? `\n${query}\n` : query;
  if (query && state.root) state.matches = state.root.leaves.filter((leaf) => leaf.words.includes(word));
  const text = query && !state.root ? state.stage.text.toLowerCase() : "";
  for (let at = text ? text.indexOf(query) : -1; at >= 0; at = text.indexOf(query, at + 1)) state.matches.push(at);
  for (const leaf of state.root ? state.matches : []) for (let item = leaf; item; item = item.parent) state.marked.add(item);
  $("matches").textContent = query ? `${state.matches.length} found` : "";
  if (state.root) draw(state);
}

function nextMatch(step) {
  const count = state.matches.length;
  if (!count) return;
  state.position = (Math.max(state.position, -step) + step + count) % count;
  $("matches").textContent = `${state.position + 1} of ${count}`;
  const match = state.matches[state.position];
  if (state.root) return reveal(match);
  const { text } = state.stage;
  const end = match + $("search").value.trim().length;
  $("code").replaceChildren(text.slice(0, match));
  const mark = added($("code"), "mark", text.slice(match, end));
  $("code").append(text.slice(end));
  mark.scrollIntoView({ block: "center" });
}

function showStage(name) {
  const stage = stages.get(name);
  if (stage.nodes && !trees.has(name)) trees.set(name, treeOf(stage));
  Object.assign(state, { stage, root: trees.get(name), selected: null });
  for (const button of $("stages").children) button.setAttribute("aria-pressed", button.textContent === name);
  $("graph").toggleAttribute("hidden", !stage.nodes);
  $("fit").hidden = $("fold").hidden = !stage.nodes;
  $("code").hidden = Boolean(stage.nodes);
  $("code").textContent = stage.text ?? "";
  showDetails(stage, null);
  search();
  if (state.root) frame(state.root, READABLE, 1.2);
}

document.title = `${program.title} · gradkiln`;
$("title").textContent = $("title").title = program.title;
for (const name of stages.keys()) added($("stages"), "button", name).onclick = () => showStage(name);
$("search").oninput = search;
$("search").onkeydown = (event) => void (event.key === "Enter" && nextMatch(event.shiftKey ? -1 : 1));
$("fit").onclick = () => frame(state.root, SMALLEST_SCALE, 1.2);
$("fold").onclick = () => {
  foldToStart(state.root);
  showStage(state.stage.stage);
};
listenToPointer(clicked);
drawArena((node) => {
  showStage("memory");
  reveal(state.root.leaves.find((leaf) => leaf.node === node));
});
showStage(program.first);
