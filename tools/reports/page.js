// Wires the page up, after the other scripts.

// A narrow window gets diagrams with the text under the boxes. Their markup was escaped when the page was made.
const drawings = [...document.querySelectorAll("[data-graph]")].map((holder) => ({ holder, wide: holder.firstElementChild }));

function fitWindow() {
  byId("diagram").classList.toggle("narrow", narrow.matches);
  drawings.forEach(({ holder, wide }, i) => {
    if (narrow.matches) holder.innerHTML = data.narrow[i];
    else if (!wide.isConnected) holder.replaceChildren(wide);
  });
  findShapes();
  if (depth) render(false);
}

narrow.onchange = fitWindow;
fitWindow();
// The panel starts under the header, which grows when the title wraps. Only these two need its height.
new ResizeObserver(([{ target }]) => {
  if (target.offsetHeight !== parseInt(getComputedStyle(panel).getPropertyValue("--header"))) {
    for (const element of [panel, byId("diagram")]) element.style.setProperty("--header", `${target.offsetHeight}px`);
  }
}).observe(document.querySelector("header"));

for (const element of document.querySelectorAll("[data-list]")) {
  const [title, rows] = data.lists[element.dataset.list];
  element.onclick = () => openPanel({ title, groups: [["", ordered(rows)]] }, element);
}
for (const element of document.querySelectorAll(".copy")) {
  element.onclick = () => {
    getSelection().selectAllChildren(element.previousElementSibling);
    // Unlike navigator.clipboard, this works from a file and in a notebook's frame.
    element.textContent = document.execCommand("copy") ? "Copied" : "Selected";
    setTimeout(() => (element.textContent = "Copy"), 1500);
  };
}
document.onkeydown = (event) => {
  if (event.key === "Escape") closePanel();
  if (event.key === "/" && event.target.tagName !== "INPUT") {
    event.preventDefault();
    byId("search").select();
    byId("search").focus();
  }
};
byId("search").disabled = false;
document.body.dataset.ready = "";
