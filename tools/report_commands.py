"""The commands that report on a Plan."""

from __future__ import annotations

import argparse
from typing import Any

from . import flags
from .compiling import MODEL_HELP, plan_model
from .reports import headline


def add_commands(commands: Any) -> None:
    parser = commands.add_parser("plan", help="show where a model breaks, and why")
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    parser.add_argument("--json", action="store_true", help="print the Plan as JSON")
    flags.add_model_flags(parser)
    parser.set_defaults(run=_plan)


def _plan(args: argparse.Namespace) -> int:
    plan = plan_model(args, args.model)
    print(plan.to_json() if args.json else headline(plan))
    return 0
