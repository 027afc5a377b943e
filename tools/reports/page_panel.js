// The side panel. It shows a view: one segment, {position, mark}, or lists of nodes, {title, groups, mark}.
// `mark` is the row to point out. Views form a trail, with an entry in the browser's history for each.

const panel = byId("panel"), panelBody = byId("panel-body");
const LONGEST_TRAIL = 20; // browsers keep only so many entries
let trail = [], depth = 0, opener = null;
const current = () => trail[depth - 1];

// History. A frame's would mix with that of the notebook around it, so a frame keeps none.

const keepsHistory = window.parent === window;
let historyDepth = 0, goingBack = false;

function syncHistory() {
  if (!keepsHistory || goingBack) return;
  while (historyDepth < depth) {
    history.scrollRestoration = "manual";
    history.pushState({ depth: ++historyDepth }, "");
  }
  if (historyDepth > depth) {
    goingBack = true;
    history.go(depth - historyDepth);
  }
}

if (keepsHistory && history.state) history.replaceState(null, "");
addEventListener("popstate", ({ state }) => {
  historyDepth = state?.depth ?? 0;
  if (!historyDepth) setTimeout(() => historyDepth || (history.scrollRestoration = "auto"));
  if (goingBack) {
    goingBack = false;
    syncHistory();
  } else {
    depth = Math.min(historyDepth, trail.length);
    render();
  }
});

function moveTo(newDepth, view, focus = true) {
  depth = Math.min(newDepth, LONGEST_TRAIL);
  if (view) trail = [...trail.slice(0, depth - 1), view];
  render(focus);
  syncHistory();
}

function openPanel(view, from, focus = true) {
  opener = from;
  moveTo(1, view, focus);
}

const closePanel = () => depth && moveTo(0);

// Go to a segment from the row `from` of this view, which the way back then points out.
function follow(position, mark, from = mark) {
  current().mark = from;
  moveTo(depth + 1, { position, mark });
  reveal();
}

function step(position) {
  if (!segments[position]) return;
  moveTo(depth, { position }, !byId("steps").contains(document.activeElement));
  reveal();
}

// The boxes of the diagram and the cells of the strip, each with the positions that it stands for.

let shapes = [];
const boxOf = (position) => shapes.find(({ isBox, members }) => isBox && members.includes(position));
const chosenRepeats = new Map(); // by fold
const reveal = () => narrow.matches || boxOf(current().position)?.element.scrollIntoView({ block: "nearest" });

function findShapes() {
  shapes = [...document.querySelectorAll("[data-segments]")].map((element) => {
    const [start, stop, step] = element.dataset.segments.split(" ").map(Number);
    const graph = element.closest("[data-graph]")?.dataset.graph;
    const numbers = Array.from({ length: Math.ceil((stop - start) / step) }, (_, i) => start + i * step);
    const members = graph ? numbers.map((number) => graphs[graph].positions[number]) : numbers;
    const fold = element.dataset.fold && `${graph} ${element.dataset.fold}`;
    element.onclick = () => openPanel({ position: members[chosenRepeats.get(fold) ?? 0] }, element);
    element.onkeydown = (event) => {
      if (event.key !== "Enter" && event.key !== " ") return;
      event.preventDefault();
      event.stopPropagation();
      element.onclick();
    };
    return { element, members, fold, isBox: Boolean(graph) };
  });
}

// Outline the shapes of one segment, and dim those that hold none of `homes`.
function highlight(selected, homes) {
  for (const { element, members } of shapes) {
    element.classList.toggle("selected", members.includes(selected));
    element.classList.toggle("dim", Boolean(homes) && !members.some((i) => homes.has(i)));
  }
}

// Drawing a view

let shown;
const segmentName = (position) => [segments[position].label, segments[position].graph.prefix.slice(0, -1)].filter(Boolean).join(" of ");

function render(focus = true) {
  const view = current(), last = shown;
  shown = view;
  panel.hidden = !view;
  document.querySelector("main").inert = Boolean(view) && narrow.matches;
  const query = view ? trail[0].query ?? "" : "";
  if (byId("search").value !== query) byId("search").value = query;
  if (!view) {
    highlight();
    // From a box, the focus returns to the box of the segment that was shown last.
    const box = opener?.matches(".segment") && boxOf(last?.position)?.element;
    if (focus) (box || opener)?.focus({ preventScroll: !box });
    return;
  }
  const before = trail[depth - 2];
  byId("back").hidden = !before;
  if (before) byId("back").textContent = `← Back to ${before.title ?? segmentName(before.position)}`;
  byId("steps").hidden = view.position === undefined;
  const [title, ...body] = view.groups ? listView(view) : segmentView(view);
  byId("panel-title").replaceChildren(...title);
  panelBody.replaceChildren(...body.filter(Boolean));
  panelBody.scrollTop = 0;
  const marked = [...panelBody.querySelectorAll(".marked")].at(-1);
  if (marked) panelBody.scrollTop = marked.offsetTop - panelBody.offsetTop - panelBody.clientHeight / 3;
  if (focus) (marked ?? panel).focus({ preventScroll: true });
}

const linkTo = (position, mark, from, word = "") => button("link", word + segmentName(position), (event) => {
  event.stopPropagation();
  follow(position, mark, from);
});

function nodeView(row, mark, { brief = false, links = [] } = {}) {
  const place = [data.names[row], field("module", row)].filter(Boolean).join(" in ");
  const tag = field("tags", row).split("|")[0];
  const view = make("div", `node ${segments[data.homes[row]]?.kind ?? ""}`,
    make("div", "head", make("b", "title", brief ? data.names[row] : field("op", row)), make("span", "", field("type", row))),
    make("div", "note", !brief && `${place} `, ...links),
    !brief && field("why", row) && make("div", "why", tag && make("span", "tag", tag), tag && " ", field("why", row)),
    !brief && field("source", row) && make("div", "source", field("source", row)),
  );
  view.tabIndex = -1;
  view.classList.toggle("marked", row === mark);
  return view;
}

// A node in a list leads to its segment. A weight or an input has none, and leads to the first that reads it.
function hitView(row, mark) {
  const home = data.homes[row], position = home >= 0 ? home : readers.get(row)?.[0];
  if (position === undefined) return nodeView(row, mark);
  const view = nodeView(row, mark, { links: [linkTo(position, row, row, home >= 0 ? "" : "read by ")] });
  view.classList.add("hit");
  view.onclick = () => {
    const selecting = !getSelection().isCollapsed && getSelection().containsNode(view, true);
    if (!selecting) follow(position, row);
  };
  return view;
}

// Nodes at fault first, then others that compute, then views, then weights. `finer` gives 0, 1 or 2,
// to rank within each of those.
function ordered(rows, finer = () => 0) {
  const ranks = Array.from({ length: 18 }, () => []);
  for (const row of rows) {
    const atFault = data.culprits[row] && data.homes[row] >= 0;
    ranks[6 * (atFault ? COMPUTES : data.roles[row]) + 2 * finer(row) + Number(!atFault)].push(row);
  }
  return [].concat(...ranks);
}

function listView({ title, groups, mark }) {
  const homes = new Set();
  let count = 0, outside = 0;
  for (const row of groups[0]?.[1] ?? []) {
    count++;
    outside += inPyTorch(row);
    if (data.homes[row] >= 0) homes.add(data.homes[row]);
  }
  highlight(undefined, homes);
  if (!count) return [[title], make("p", "note", "Nothing matches.")];
  const counts = `${plural(count, "node")} in ${plural(homes.size, "segment")}, ${whole(outside)} in PyTorch`;
  return [[title], ...groups.flatMap(([heading, rows], i) => [
    i ? make("h3", "", heading) : make("p", "note", heading && `${heading}: `, counts),
    paged(make("div", "nodes"), rows, (row) => hitView(row, mark), rows.indexOf(mark)),
  ])];
}

function showSteps(position) {
  const box = boxOf(position), members = box?.members ?? [], index = members.indexOf(position), input = byId("repeat");
  if (box?.fold) chosenRepeats.set(box.fold, index);
  byId("repeats").hidden = members.length < 2;
  byId("repeats").firstChild.textContent = box?.fold ? "Repeat" : "Number";
  byId("repeats").lastChild.textContent = `of ${whole(members.length)}`;
  input.style.setProperty("--digits", String(members.length).length);
  Object.assign(input, { max: members.length, value: index + 1 });
  input.onchange = () => {
    const chosen = members[Math.min(Math.max(Math.round(input.valueAsNumber) || 1, 1), members.length) - 1];
    if (current()?.position === position) step(chosen); // it also fires when the panel closes
  };
  for (const [id, other, text] of [["previous", position - 1, "First"], ["next", position + 1, "Last"]]) {
    const name = segments[other]?.label;
    byId(id).textContent = !name ? `${text} segment` : id === "next" ? `${name} ›` : `‹ ${name}`;
    byId(id).setAttribute("aria-label", name ? `${id}: ${name}` : `${text} segment`);
    byId(id).setAttribute("aria-disabled", !name);
    byId(id).onclick = () => step(other);
  }
}

function segmentView({ position, mark }) {
  const segment = segments[position], { graph } = segment;
  const where = { engine: "TensorRT engine", pytorch: "PyTorch", collective: "PyTorch, with a collective" }[segment.kind];
  const owner = graph.holder < 0 ? "model" : "body";
  const source = (row) => [data.homes[row] < 0 ? `an input of the ${owner}` : linkTo(data.homes[row], row, row, "from ")];
  const targets = (row) => {
    const all = readers.get(row) ?? [], rest = all.length - 12;
    const links = all.slice(0, 12).map((reader) => linkTo(reader, row, row, "to "));
    return [...links, rest > 0 && `and ${whole(rest)} more `, graph.results.has(row) && `an output of the ${owner}`];
  };
  const bodies = (row) => graphs.filter((body) => body.holder === row && body.positions.length)
    .map((body) => linkTo(body.positions[0], undefined, row, "runs "));
  // An output is one of the nodes too, and is marked there.
  const list = (title, className, rows, options, marked = mark) => rows.length ? [
    make("h3", "", title),
    paged(make("div", className), rows, (row) => nodeView(row, marked, options(row)), rows.indexOf(marked)),
  ] : [];
  showSteps(position);
  highlight(position);
  const naming = segment.kind === "engine" ? "acc is an engine" : "gpu is PyTorch, on any device";
  return [
    [`${segment.label} `, make("code", "", segment.name)],
    make("p", "", make("span", `tag ${segment.kind}`, where), ` ${[plural(segment.ops, "computing op"), segment.flops].filter(Boolean).join(", ")}`),
    make("p", "note", `Segments are numbered from 0 in run order. The compiled module and the commands call this one ${segment.name}: in Torch-TensorRT's names, ${naming}.`),
    graph.holder >= 0 && make("p", "note", `It is in the body ${graph.prefix.slice(0, -1)}, run by `, linkTo(data.homes[graph.holder], graph.holder, mark)),
    ...segment.profiles.map((text) => make("p", "note", text)),
    ...list(`${plural(segment.inputs.length, "input")}, ${segment.bytesIn}`, "inputs", segment.inputs, (row) => ({ brief: true, links: source(row) })),
    ...list(`${plural(segment.outputs.length, "output")}, ${segment.bytesOut}`, "outputs", segment.outputs, (row) => ({ brief: true, links: targets(row) }), null),
    ...list(plural(segment.rows.length, "node"), "nodes", segment.rows, (row) => ({ links: bodies(row) })),
    ...list(`Weights and sizes that it holds: ${whole(segment.held.length)}`, "held", segment.held, () => ({ brief: true })),
  ];
}

// Keys in the panel never scroll the page behind it.
panel.onkeydown = (event) => {
  const { key, target } = event, { position } = current() ?? {};
  if (target.tagName === "INPUT" || event.altKey || event.ctrlKey || event.metaKey) return;
  const page = 0.9 * panelBody.clientHeight, all = panelBody.scrollHeight;
  const scroll = { ArrowDown: 48, ArrowUp: -48, PageDown: page, PageUp: -page, End: all, Home: -all }[key]
    ?? (key === " " && target.tagName !== "BUTTON" ? (event.shiftKey ? -page : page) : 0);
  if (position === undefined && (key === "ArrowDown" || key === "ArrowUp")) {
    const stops = [...panelBody.querySelectorAll(".node, .more")];
    const next = stops[stops.indexOf(target.closest(".node, .more")) + Math.sign(scroll)];
    (next ?? (scroll < 0 && current().query ? byId("search") : target)).focus();
  } else if (position !== undefined && (key === "ArrowLeft" || key === "ArrowRight")) {
    step(position + (key === "ArrowLeft" ? -1 : 1));
  } else if (key === "Enter" && target.matches(".hit")) {
    target.click();
  } else if (scroll) {
    panelBody.scrollTop += scroll;
  } else {
    return;
  }
  event.preventDefault();
};
byId("close").onclick = closePanel;
byId("back").onclick = () => moveTo(depth - 1);
