"""``python -m trtsplit``."""

from trtsplit.tools.cli import main

raise SystemExit(main())
