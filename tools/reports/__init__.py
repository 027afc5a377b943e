"""Reports on a Plan, as its own methods reach them. They read nothing else, and need no torch."""

from __future__ import annotations

from trtsplit.tools.reports.diagram import to_svg
from trtsplit.tools.reports.explanation import explain
from trtsplit.tools.reports.exports import to_dot, to_networkx
from trtsplit.tools.reports.page import to_html, to_notebook
from trtsplit.tools.reports.text import headline

__all__ = ["explain", "headline", "to_dot", "to_html", "to_networkx", "to_notebook", "to_svg"]
