// The page's side panel, search and module tree. Names reach the document only as text nodes.

const PAGE = 200; // rows added to a list at a time
const byId = (id) => document.getElementById(id);
const plural = (n, noun) => `${n.toLocaleString("en")} ${noun}${n === 1 ? "" : "s"}`;

function make(tag, className = "", ...children) {
  const element = document.createElement(tag);
  if (className) element.className = className;
  element.append(...children.filter(Boolean));
  return element;
}

function button(className, text, onclick) {
  return Object.assign(make("button", className, text), { onclick });
}

async function unpack() {
  const text = atob(byId("data").textContent);
  const bytes = new Uint8Array(text.length);
  for (let i = 0; i < text.length; i++) bytes[i] = text.charCodeAt(i);
  return new Response(new Response(bytes).body.pipeThrough(new DecompressionStream("gzip"))).json();
}

const data = await unpack();
const field = (name, row) => data[name].texts[data[name].rows[row]];
const segments = data.segments.map(([name, kind, ops, flops, inputs, outputs, bytesIn, bytesOut]) => (
  { name, kind, ops, flops, inputs, outputs, bytesIn, bytesOut, rows: [] }
));
data.homes.forEach((home, row) => segments[home]?.rows.push(row));
const shapes = [...document.querySelectorAll("[data-segments]")].map((element) => {
  const [start, stop, step] = element.dataset.segments.split(" ").map(Number);
  return { element, members: Array.from({ length: Math.ceil((stop - start) / step) }, (_, i) => start + i * step) };
});

// Lists of nodes

function paged(parent, items, render, from = 0) {
  parent.append(...items.slice(from, from + PAGE).map(render));
  const left = items.length - from - PAGE;
  if (left > 0) {
    parent.append(button("link more", `Show more (${left.toLocaleString("en")} left)`, (event) => {
      event.target.remove();
      paged(parent, items, render, from + PAGE);
    }));
  }
  return parent;
}

function nodeView(row, { brief = false, linked = false } = {}) {
  const home = data.homes[row], segment = segments[home];
  const place = [data.names[row], field("module", row)].filter(Boolean).join(" in ");
  return make("div", `node ${segment?.kind ?? ""}`,
    make("div", "head", make("b", "title", brief ? data.names[row] : field("op", row)), make("span", "", field("type", row))),
    !brief && make("div", "note", `${place} `, linked && segment && button("link", segment.name, () => showSegment(home))),
    !brief && field("why", row) && make("div", "why", field("why", row)),
    !brief && field("source", row) && make("div", "source", field("source", row)),
  );
}

function openPanel(title, ...children) {
  byId("panel-title").textContent = title;
  byId("panel-body").replaceChildren(...children.filter(Boolean));
  byId("panel").hidden = false;
  byId("panel-body").scrollTop = 0;
}

// Outline the boxes of one segment, and dim those that hold none of `homes`.
function highlight(selected, homes) {
  for (const { element, members } of shapes) {
    element.classList.toggle("selected", members.includes(selected));
    element.classList.toggle("dim", Boolean(homes) && !members.some((i) => homes.has(i)));
  }
}

function closePanel() {
  byId("panel").hidden = true;
  byId("search").value = "";
  highlight();
}

function showNodes(title, rows) {
  const homes = new Set(rows.map((row) => data.homes[row]));
  homes.delete(-1);
  const outside = (row) => data.homes[row] >= 0 && segments[data.homes[row]].kind !== "engine";
  const first = rows.filter(outside);
  const counts = `${plural(rows.length, "node")} in ${plural(homes.size, "segment")}, ${first.length.toLocaleString("en")} in PyTorch`;
  openPanel(title, make("p", "note", rows.length ? counts : "Nothing matches."),
    paged(make("div", "nodes"), first.concat(rows.filter((row) => !outside(row))), (row) => nodeView(row, { linked: true })));
  highlight(undefined, homes);
}

function showSegment(position, members = [position]) {
  const segment = segments[position];
  const where = { engine: "TensorRT engine", pytorch: "PyTorch", collective: "PyTorch, with a collective" }[segment.kind];
  let stepper;
  if (members.length > 1) {
    const input = Object.assign(make("input"), { id: "repeat", type: "number", min: 1, max: members.length, value: members.indexOf(position) + 1 });
    input.onchange = () => {
      const index = Math.min(Math.max(Math.round(input.valueAsNumber) || 1, 1), members.length) - 1;
      input.onchange = null; // removing a focused input fires it again
      showSegment(members[index], members);
      byId("repeat").focus();
    };
    stepper = make("label", "note", "This box stands for several segments. Showing", input, `of ${members.length.toLocaleString("en")}`);
  }
  const values = (title, rows, bytes) => [
    make("h3", "", `${plural(rows.length, title)}, ${bytes}`),
    paged(make("div"), rows, (row) => nodeView(row, { brief: true })),
  ];
  openPanel(segment.name, stepper,
    make("p", "", make("span", `tag ${segment.kind}`, where), ` ${[plural(segment.ops, "computing op"), segment.flops].filter(Boolean).join(", ")}`),
    ...values("input", segment.inputs, segment.bytesIn), ...values("output", segment.outputs, segment.bytesOut),
    make("h3", "", plural(segment.rows.length, "node")), paged(make("div", "nodes"), segment.rows, (row) => nodeView(row)));
  highlight(position);
}

// Search: every word must be in a node's name, op, type, module, class, source line or reason.

function search(query) {
  const words = query.toLowerCase().replaceAll("torch.ops.", "").split(/\s+/).filter(Boolean);
  if (!words.length) return closePanel();
  let rows = data.names.map((_, row) => row);
  for (const word of words) {
    const has = (text) => text.toLowerCase().includes(word) || text.toLowerCase().includes(word.replace("::", "."));
    const columns = ["op", "type", "module", "class", "source", "why"].map((name) => [data[name].rows, data[name].texts.map(has)]);
    rows = rows.filter((row) => columns.some(([codes, hits]) => hits[codes[row]]) || has(data.names[row]));
  }
  showNodes(`Search: ${query.trim()}`, rows);
}

// The module tree. A branch is the modules under one path, or under several alike. It is split only when it is shown.

const modules = data.module.texts.map((path, code) => ({ path, code, kind: "", inside: 0, outside: 0 }));
data.homes.forEach((home, row) => {
  if (home < 0) return;
  const module = modules[data.module.rows[row]];
  module.kind = field("class", row);
  if (data.computes[row]) module[segments[home].kind === "engine" ? "inside" : "outside"]++;
});

// `members` holds [module, where the rest of its path starts].
function branchOf(name, members) {
  const branch = { name, members, kind: "", inside: 0, outside: 0, parent: false };
  for (const [module, rest] of members) {
    branch.inside += module.inside;
    branch.outside += module.outside;
    if (rest < module.path.length) branch.parent ||= module.inside + module.outside > 0;
    else branch.kind = module.kind;
  }
  return branch;
}

// Three or more neighbours that differ only in a number, and are placed alike, fold into one.
function childrenOf(parent) {
  const byName = new Map(), runs = [];
  for (const [module, rest] of parent.members) {
    if (rest >= module.path.length) continue;
    const dot = module.path.indexOf(".", rest), end = dot < 0 ? module.path.length : dot;
    const name = module.path.slice(rest, end);
    if (!byName.has(name)) byName.set(name, []);
    byName.get(name).push([module, end + 1]);
  }
  const key = (item) => [item.name.replace(/\d+/g, ""), item.kind, item.inside, item.outside].join(" ");
  for (const [name, members] of byName) {
    const child = branchOf(name, members);
    if (!child.inside && !child.outside) continue;
    if (runs.length && key(runs.at(-1)[0]) === key(child)) runs.at(-1).push(child);
    else runs.push([child]);
  }
  return runs.flatMap((run) => run.length < 3 ? run : {
    ...branchOf(`${run[0].name} … ${run.at(-1).name}`, run.flatMap(({ members }) => members)),
    kind: `× ${run.length} ${run[0].kind}`,
  });
}

function showModule({ name, members }) {
  const codes = new Set(members.map(([module]) => module.code));
  const [first, last] = [members[0], members.at(-1)].map(([module, rest]) => module.path.slice(0, Math.max(rest - 1, 0)));
  const rows = data.names.map((_, row) => row).filter((row) => data.homes[row] >= 0 && codes.has(data.module.rows[row]));
  showNodes(first === last ? first || name : `${first} … ${last}`, rows);
}

// `room` is how many more rows may open unasked, on the way to the first fallback.
function branchView(item, room) {
  const total = item.inside + item.outside;
  const meter = make("span", "meter");
  meter.style.setProperty("--share", item.outside ? `min(${(100 * item.inside) / total}%, 100% - 3px)` : "100%");
  const toggle = make(item.parent ? "button" : "span", "toggle");
  const view = make("div", "branch", make("div", "twig", toggle,
    button(item.outside && !(item.inside && item.parent) ? "name pytorch" : "name", item.name, () => showModule(item)),
    make("small", "", item.kind), meter,
    make("span", "amount", `${item.inside.toLocaleString("en")} of ${total.toLocaleString("en")}`)));
  if (!item.parent) return view;
  const expand = (children, left = 0) => {
    const open = children.length > 0;
    toggle.setAttribute("aria-expanded", open);
    view.replaceChildren(view.firstChild);
    const next = children.length === 1 ? children[0] : children.find((child) => child.outside);
    if (open) paged(view, children, (child) => branchView(child, child === next ? left : 0));
  };
  toggle.setAttribute("aria-label", `Expand ${item.name}`);
  toggle.onclick = () => expand(toggle.getAttribute("aria-expanded") === "false" ? childrenOf(item) : []);
  const children = room > 0 ? childrenOf(item) : [];
  expand(item === root || children.length <= room ? children : [], room - children.length);
  return view;
}

// Wiring

for (const { element, members } of shapes) {
  element.onclick = () => showSegment(members[0], members);
  element.onkeydown = (event) => {
    if (event.key !== "Enter" && event.key !== " ") return;
    event.preventDefault();
    element.onclick();
  };
}
for (const element of document.querySelectorAll("[data-list]")) {
  element.onclick = () => showNodes(...data.lists[element.dataset.list]);
}
for (const element of document.querySelectorAll(".copy")) {
  element.onclick = () => {
    getSelection().selectAllChildren(element.previousElementSibling);
    // Unlike navigator.clipboard, this works from a file and in a notebook's frame.
    element.textContent = document.execCommand("copy") ? "Copied" : "Selected";
    setTimeout(() => (element.textContent = "Copy"), 1500);
  };
}
byId("theme").onclick = () => {
  const { dataset } = document.documentElement;
  const dark = dataset.theme ? dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  dataset.theme = dark ? "light" : "dark";
};
byId("close").onclick = closePanel;
byId("search").oninput = (event) => search(event.target.value);
document.onkeydown = (event) => {
  if (event.key === "Escape") closePanel();
  if (event.key === "/" && event.target.tagName !== "INPUT") {
    event.preventDefault();
    byId("search").focus();
  }
};
const root = branchOf("whole model", modules.map((module) => [module, 0]));
byId("tree").replaceChildren(branchView(root, 20));
byId("search").disabled = false;
document.body.dataset.ready = "";
