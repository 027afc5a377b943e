// The theme, the Plan's data, and helpers for the other scripts. Names reach the document only as text nodes.

const byId = (id) => document.getElementById(id);
const whole = (n) => n.toLocaleString("en");
const plural = (n, noun) => `${whole(n)} ${noun}${n === 1 ? "" : "s"}`;
const narrow = matchMedia("(max-width: 640px)");

function make(tag, className = "", ...children) {
  const element = document.createElement(tag);
  if (className) element.className = className;
  element.append(...children.filter(Boolean));
  return element;
}

function button(className, text, onclick) {
  return Object.assign(make("button", className, text), { onclick });
}

// A notebook's frame has no storage, so there a choice lasts only as long as the frame.
function stored(use) {
  try { return use(localStorage); } catch { return null; }
}

const THEME = "trtsplit-theme", savedTheme = stored((storage) => storage.getItem(THEME));
if (savedTheme === "light" || savedTheme === "dark") document.documentElement.dataset.theme = savedTheme;
byId("theme").onclick = () => {
  const { dataset } = document.documentElement;
  const dark = dataset.theme ? dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  dataset.theme = dark ? "light" : "dark";
  stored((storage) => storage.setItem(THEME, dataset.theme));
};

async function unpack() {
  const text = atob(byId("data").textContent);
  const bytes = new Uint8Array(text.length);
  for (let i = 0; i < text.length; i++) bytes[i] = text.charCodeAt(i);
  const data = await new Response(new Response(bytes).body.pipeThrough(new DecompressionStream("gzip"))).json();
  for (const steps of [data.homes, ...Object.values(data).map((column) => column.rows ?? [])]) {
    for (let i = 1; i < steps.length; i++) steps[i] += steps[i - 1];
  }
  return data;
}

// A node is known by its row, and a segment by its position in run order.
const data = await unpack();
const field = (name, row) => data[name].texts[data[name].rows[row]];
const COMPUTES = 0;
const SIDES = { engine: "TensorRT", pytorch: "PyTorch", collective: "Collective" };

// The model's own graph, then each body of control flow. `holder` is the row of the node that runs a body.
const graphs = data.graphs.map(([prefix, holder, results]) => ({ prefix, holder, results: new Set(results), positions: [] }));
const segments = data.segments.map(([name, graph, kind, ops, flops, inputs, outputs, bytesIn, bytesOut, held, profiles], position) => {
  const label = `${SIDES[kind]} ${graphs[graph].positions.length}`;
  graphs[graph].positions.push(position);
  return { name, label, graph: graphs[graph], kind, ops, flops, inputs, outputs, bytesIn, bytesOut, held, profiles, rows: [] };
});
data.homes.forEach((home, row) => segments[home]?.rows.push(row));
const inPyTorch = (row) => data.homes[row] >= 0 && segments[data.homes[row]].kind !== "engine";

// For each row, the segments that are handed its value or hold a copy of it.
const readers = new Map();
segments.forEach(({ inputs, held }, position) => {
  for (const row of inputs.concat(held)) readers.get(row)?.push(position) ?? readers.set(row, [position]);
});

// Long lists come a page at a time, starting with the page that has the item at `around`.
const PAGE = 200;

function paged(parent, items, render, around = 0) {
  const page = (from) => items.slice(from, from + PAGE).map(render);
  const more = (from, step) => {
    if (from < 0 || from >= items.length) return [];
    const text = step > 0 ? `Show more (${whole(items.length - from)} left)` : `Show earlier (${whole(from + PAGE)})`;
    return [button("link more", text, ({ target }) => {
      const added = page(from), rest = more(from + step, step);
      target.replaceWith(...(step > 0 ? [...added, ...rest] : [...rest, ...added]));
      const nearest = added.at(step > 0 ? 0 : -1);
      (nearest.querySelector(".name") ?? nearest).focus();
    })];
  };
  const from = PAGE * Math.floor(Math.max(around, 0) / PAGE);
  parent.append(...more(from - PAGE, -PAGE), ...page(from), ...more(from + PAGE, PAGE));
  return parent;
}
