// The module tree. A branch is the modules under one path, or under several alike. It is split only when it is shown.

// `faults` counts a module's own nodes that are at fault, and `tag` is the reason of the first.
const modules = data.module.texts.map((path, code) => ({ path, code, kind: "", inside: 0, outside: 0, faults: 0, tag: "" }));
data.homes.forEach((home, row) => {
  if (home < 0) return;
  const module = modules[data.module.rows[row]];
  module.kind = field("class", row);
  if (data.roles[row] === COMPUTES) module[inPyTorch(row) ? "outside" : "inside"]++;
  if (data.culprits[row] && !module.faults++) module.tag = field("tags", row).split("|")[0];
});

// `members` holds [module, where the rest of its path starts]. Only the branch's own module gives it a tag.
function branchOf(name, members) {
  const branch = { name, members, kind: "", inside: 0, outside: 0, faults: 0, ownFaults: 0, tag: "", parent: false };
  for (const [module, rest] of members) {
    branch.inside += module.inside;
    branch.outside += module.outside;
    branch.faults += module.faults;
    if (rest < module.path.length) {
      branch.parent ||= module.inside + module.outside + module.faults > 0;
    } else {
      branch.kind = module.kind;
      branch.ownFaults += module.faults;
      branch.tag ||= module.tag;
    }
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
  const key = (item) => [item.name.replace(/\d+/g, ""), item.kind, item.inside, item.outside, item.faults, item.tag].join(" ");
  for (const [name, members] of byName) {
    const child = branchOf(name, members);
    if (!child.inside && !child.outside && !child.faults) continue;
    if (runs.length && key(runs.at(-1)[0]) === key(child)) runs.at(-1).push(child);
    else runs.push([child]);
  }
  return runs.flatMap((run) => run.length < 3 ? run : {
    ...branchOf(`${run[0].name} … ${run.at(-1).name}`, run.flatMap(({ members }) => members)),
    layers: run,
  });
}

function showModule({ name, members }, from) {
  const codes = new Set(members.map(([module]) => module.code));
  const [first, last] = [members[0], members.at(-1)].map(([module, rest]) => module.path.slice(0, Math.max(rest - 1, 0)));
  const rows = data.names.map((_, row) => row).filter((row) => data.homes[row] >= 0 && codes.has(data.module.rows[row]));
  openPanel({ title: first === last ? first || name : `${first} … ${last}`, groups: [["", ordered(rows)]] }, from);
}

// `room` is how many more rows may open unasked, on the way to the first module at fault.
function branchView(item, room) {
  const total = item.inside + item.outside;
  const meter = make("span", "meter");
  meter.style.setProperty("--share", item.outside || !total ? `min(${(100 * item.inside) / (total || 1)}%, 100% - 3px)` : "100%");
  const toggle = make(item.parent ? "button" : "span", "toggle");
  const unfold = item.layers && button("link unfold", "", () => fill(unfolded ? childrenOf(item) : item.layers));
  const view = make("div", "branch", make("div", item.tag ? "twig culprit" : "twig", toggle,
    make("span", "label", button("name", item.name, ({ target }) => showModule(item, target)),
      make("small", "", [item.layers && `× ${whole(item.layers.length)}`, item.kind].filter(Boolean).join(" ")),
      item.tag && make("span", "tag pytorch", item.tag), unfold),
    meter, make("span", "amount", `${whole(item.inside)} of ${whole(total)}`)));
  // A fold opens either to what its layers have in common, or to the layers themselves.
  let unfolded = false;
  const fill = (children, left = 0) => {
    unfolded = children === item.layers;
    if (unfold) unfold.textContent = unfolded ? "fold" : "show each";
    if (item.parent) toggle.setAttribute("aria-expanded", children.length > 0);
    while (view.children.length > 1) view.lastChild.remove();
    const next = children.length === 1 ? children[0] : children.find((child) => child.faults) ?? children.find((child) => child.outside);
    paged(view, children, (child) => branchView(child, child === next ? left : 0));
  };
  if (item.parent) {
    toggle.setAttribute("aria-label", `Expand ${item.name}`);
    toggle.onclick = () => fill(view.children.length > 1 ? [] : childrenOf(item));
  }
  const children = item.parent && room > 0 && (item === root || !item.tag || item.faults > item.ownFaults) ? childrenOf(item) : [];
  fill(item === root || children.length <= room ? children : [], room - children.length);
  return view;
}

const root = branchOf("whole model", modules.map((module) => [module, 0]));
byId("tree").replaceChildren(branchView(root, 32));
