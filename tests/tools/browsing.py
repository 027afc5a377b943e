"""What the browser tests share. Their fixtures are in ``reports/conftest.py``."""

import pytest

playwright = pytest.importorskip("playwright.sync_api", reason="needs playwright, from the dev extra")
expect = playwright.expect

# The diagram's labels that meet another, or leave the picture. A label is measured by its getBBox,
# since Firefox adds a pixel on each side of its getBoundingClientRect.
OVERLAPS = """() => {
  const boxes = [...document.querySelectorAll("#diagram text")].map(t => {
    const box = t.getBBox(), m = t.getScreenCTM();
    return [t.textContent, new DOMRect(m.a * box.x + m.e, m.d * box.y + m.f, m.a * box.width, m.d * box.height)];
  });
  const frame = document.querySelector("#diagram svg").getBoundingClientRect();
  const meet = (a, b) => Math.min(a.right, b.right) - Math.max(a.left, b.left) > 1
    && Math.min(a.bottom, b.bottom) - Math.max(a.top, b.top) > 1;
  return boxes.filter(([, a], i) => a.right > frame.right || boxes.slice(0, i).some(([, b]) => meet(a, b)))
    .map(([text]) => text);
}"""
