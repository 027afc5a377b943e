// Search. Exact matches are the readings of a name that `trtsplit explain` has, in any case of letters.
// Other matches have every word somewhere in their name, op, type, module, class, source line or reason.

const lowered = {};
const lower = (name) => (lowered[name] ??= (data[name].texts ?? data[name]).map((text) => text.toLowerCase()));

// A test of rows, from a test of a column's texts. Null if no text passes.
function having(name, test) {
  const passes = lower(name).map(test), { rows } = data[name];
  return !passes.includes(true) ? null : rows ? (row) => passes[rows[row]] : (row) => passes[row];
}

function anyOf(...tests) {
  const live = tests.filter(Boolean);
  return live.length < 2 ? live[0] ?? (() => false) : (row) => live.some((test) => test(row));
}

// A test of module paths: whether `glob` matches whole steps of one, as `layers.*.mlp` does `model.layers.3.mlp.up`.
function pathTest(glob) {
  const escaped = (piece) => piece.replace(/\[(!?)([\w-]+)\]|[^\w]/g, (all, not, set) => (
    set ? `[${not ? "^" : ""}${set}]` : all === "?" ? "." : `\\${all}`
  ));
  const pieces = `.${glob}.`.split("*");
  if (!/[*?[]/.test(glob)) return (path) => path.includes(glob) && `.${path}.`.includes(pieces[0]);
  let patterns;
  try { patterns = pieces.map((piece) => new RegExp(escaped(piece), "g")); } catch { return () => false; }
  // Each piece is taken where it first fits, so that many stars cost no more than one.
  return (path) => {
    let at = 0;
    return path !== "" && patterns.every((pattern) => {
      pattern.lastIndex = at;
      return pattern.test(`.${path}.`) && (at = pattern.lastIndex) >= 0;
    });
  };
}

// The nodes of modules of this class, and of the modules inside those.
function ofClass(name) {
  const own = having("class", (text) => text !== "" && (text === name || name.endsWith(`.${text}`)));
  if (!own) return null;
  const paths = lower("module"), roots = new Set(data.module.rows.filter((_, row) => own(row)).map((code) => paths[code]));
  return having("module", (path) => {
    for (let end = path.length; end > 0; end = path.lastIndexOf(".", end - 1)) if (roots.has(path.slice(0, end))) return true;
    return roots.has("");
  });
}

function exactly(name) {
  const op = name.replace("::", ".").replace(/^(torch\.)?(ops\.)?/, ""), isPath = pathTest(name);
  const named = segments.map((segment, position) => name === segment.name.toLowerCase() || name === segmentName(position).toLowerCase());
  const manySteps = /[.*?[]/.test(name);
  return anyOf(
    having("names", (text) => text === name),
    named.includes(true) && ((row) => named[data.homes[row]]),
    having("module", (path) => (manySteps || path.startsWith(name) && (path[name.length] ?? ".") === ".") && isPath(path)),
    having("op", (text) => {
      const [space, word, ...overload] = text.split(".");
      return [text, `${space}.${word}`, [word, ...overload].join("."), word].includes(op);
    }),
    ofClass(name),
    /:\d+$/.test(name) && having("source", (text) => `/${text}:`.includes(`/${name.split("/").at(-1)}:`)),
    having("tags", (text) => text.split("|").includes(name)),
  );
}

// Two tests: whether a node has `word` in what it is called, and whether it has it anywhere.
function loosely(word) {
  const dotted = word.replace("::", ".").replace("torch.ops.", "");
  const has = (text) => text.includes(word) || (dotted !== word && text.includes(dotted));
  const within = (...columns) => columns.map((name) => having(name, has));
  const inSegment = word.includes("_run_on_") && segments.map(({ name }) => has(name.toLowerCase()));
  const called = anyOf(...within("op", "module", "class", "names"), /[*?]/.test(word) && having("module", pathTest(word)));
  return [called, anyOf(called, ...within("type", "source", "why", "tags"), inSegment && ((row) => inSegment[data.homes[row]]))];
}

function search(query) {
  const words = query.toLowerCase().split(/\s+/).filter(Boolean), name = words.join(" ");
  if (!name) return closePanel();
  const isExact = exactly(name), tests = words.map(loosely), exact = [], others = [];
  for (let row = 0; row < data.names.length; row++) {
    if (isExact(row)) exact.push(row);
    else if (tests.every(([, anywhere]) => anywhere(row))) others.push(row);
  }
  const isStep = others.length > 1 && having("module", pathTest(name));
  const closeness = (row) => (isStep && isStep(row) ? 0 : tests.every(([called]) => called(row)) ? 1 : 2);
  const groups = [
    ["Exact matches", ordered(exact)],
    [exact.length ? `Other matches: ${whole(others.length)}` : "", ordered(others, closeness)],
  ];
  openPanel({ title: `Search: ${query.trim()}`, query, groups: groups.filter(([, rows]) => rows.length) }, byId("search"), false);
}

byId("search").oninput = (event) => search(event.target.value);
byId("search").onkeydown = (event) => {
  if (event.key !== "Enter" && event.key !== "ArrowDown" || event.isComposing) return;
  event.preventDefault();
  if (!current()?.query) search(event.target.value);
  const first = current()?.query ? panelBody.querySelector(".node") : null;
  first?.focus();
  if (event.key === "Enter") first?.click();
};
