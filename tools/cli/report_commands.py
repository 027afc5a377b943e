"""The commands that report on a Plan: ``plan``, ``visualize``, ``explain`` and ``diff``."""

from __future__ import annotations

import argparse
import logging
import re
import sys
from collections.abc import Mapping
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trtsplit.common.files import write_atomically
from trtsplit.errors import PlanError, SettingsError, TrtsplitError
from trtsplit.partitioners.plan import Plan
from trtsplit.storage.manifest import read_plan
from trtsplit.tools import wording
from trtsplit.tools.cli import flags
from trtsplit.tools.cli.compile_commands import MODEL_HELP, plan_model

if TYPE_CHECKING:
    from trtsplit.tools.advice.ranking import Advice

log = logging.getLogger("trtsplit")

_TARGET_HELP = f"a Plan's JSON, a saved folder, or a model: {MODEL_HELP}"
#: Without --replan, a model is planned again for its first suggestion, and then up to this many nodes in all.
REPLAN_NODES = 2_000


def _share(text: str) -> float:
    match = re.fullmatch(r"(\d+\.?\d*|\.\d+)(%?)", text)
    value = Fraction(match[1]) / (100 if match[2] else 1) if match else 2
    if value > 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a share like 95% or 0.95")
    return float(value)


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number, 0 or more")
    return int(text)


def _report_path(text: str) -> Path:
    if Path(text).suffix.lower() not in (".html", ".htm", ".svg", ".dot", ".gv"):
        raise argparse.ArgumentTypeError(f"{text!r} must end in .html, .svg or .dot")
    if Path(text).is_dir():
        raise argparse.ArgumentTypeError(f"{text!r} is a folder")
    return Path(text)


def add_commands(commands: Any) -> None:
    def command(name: str, run: Any, text: str, **more: Any) -> argparse.ArgumentParser:
        parser: argparse.ArgumentParser = commands.add_parser(name, help=text, description=text, **more)
        parser.add_argument("model", metavar="MODEL_OR_PLAN", help=_TARGET_HELP)
        flags.add_model_flags(parser)
        parser.set_defaults(run=run)
        return parser

    codes = "Exit codes: 0 success, 1 an error, 2 a malformed command, 3 a check failed."
    plan = command("plan", _plan, "show where a model breaks, why, and what to fix first", epilog=codes)
    plan.add_argument("--json", action="store_true", help="print the Plan as JSON")
    checks = plan.add_argument_group("checks for CI (exit code 3)")
    checks.add_argument("--fail-above-engines", type=_count, metavar="N", help="the most engines allowed")
    for name, noun in (("ops", "ops"), ("flops", "FLOPs")):
        text = f"the least share of {noun} in TensorRT, like 95%%"
        checks.add_argument(f"--fail-below-{name}", type=_share, metavar="SHARE", help=text)
    text = "the most calls in engines whose conversion wasn't compared with eager"
    checks.add_argument("--fail-above-unchecked", type=_count, metavar="N", help=text)
    checks.add_argument("--baseline", metavar="PLAN", help="fail on a plan that is worse than PLAN")

    visualize = command("visualize", _visualize, "draw a model's segments as one page that needs no network")
    visualize.add_argument(
        "-o",
        "--output",
        type=_report_path,
        default="report.html",
        metavar="FILE",
        help="the .html, .svg or .dot file to write (default: report.html)",
    )
    for parser in (plan, visualize):
        parser.add_argument(
            "--replan",
            action=argparse.BooleanOptionalAction,
            help="plan the model again to check the advice (default: once, or more for a small model)",
        )

    explain = command("explain", _explain, "say why a node or a module is where it is")
    explain.add_argument(
        "name", metavar="NAME", help="a node, segment, module path or class, op, reason, or file:line"
    )

    diff = command("diff", _diff, "compare two plans, or the two partitioners on one model", epilog=codes)
    diff.add_argument(
        "other", metavar="OTHER", nargs="?", help="a second model or Plan (default: the global partitioner's)"
    )
    diff.add_argument("--exit-code", action="store_true", help="exit with 3 if the plans differ")


def _is_stored(target: str) -> bool:
    path = Path(target)
    if path.suffix.lower() in (".pt2", ".py"):
        return path.is_dir()
    return path.exists() or path.suffix.lower() == ".json" or ":" not in target


def _read(target: str) -> Plan:
    path = Path(target)
    if not path.exists() and path.suffix.lower() != ".json":
        raise PlanError(f"{target} doesn't exist. Give {_TARGET_HELP}.")
    if path.suffix.lower() in (".pt", ".pth", ".onnx", ".safetensors", ".engine", ".ts"):
        raise PlanError(f"Can't read a {path.suffix} file. Give {_TARGET_HELP}.")
    return read_plan(path) if path.is_dir() else Plan.load(path)


def _load(args: argparse.Namespace, *targets: str) -> list[Plan]:
    """The Plan of each target. Stored ones are read first, so that a bad one is refused at once."""
    stored = {target: _read(target) for target in targets if _is_stored(target)}
    model_flags = {"input": "input", "dynamic": "dynamic", "imports": "import", "replan": "replan"}
    given = [*flags.settings_from(args), *(word for key, word in model_flags.items() if vars(args).get(key))]
    if given and all(target in stored for target in targets):
        names = ", ".join("--" + name.replace("_", "-") for name in given)
        raise SettingsError(
            f"{targets[0]} is planned already, so {names} can't apply. Give the model instead."
        )
    return [stored.get(target) or plan_model(args, target) for target in targets]


def _with_settings(args: argparse.Namespace, settings: Mapping[str, Any]) -> argparse.Namespace:
    changed = {**vars(args), "set": [*args.set, *settings.items()]}
    return argparse.Namespace(**changed | dict.fromkeys(settings))


def _advice(args: argparse.Namespace, plan: Plan) -> Advice:
    from trtsplit.tools.advice.ranking import advise

    room = REPLAN_NODES // max(len(plan.nodes), 1)

    def replan(settings: Mapping[str, Any]) -> Plan | None:
        nonlocal room
        if room < int("min_block_size" in settings) and not args.replan:
            return None
        room -= 1
        log.info("Checking the advice: planning with other %s ...", ", ".join(settings))
        level = log.level
        log.setLevel(level if args.verbose else logging.ERROR)  # its warnings aren't about the user's plan
        try:
            return plan_model(_with_settings(args, {**settings, "failure_dir": None}), args.model)
        except TrtsplitError as error:
            log.debug("That failed: %s", error)
            return None
        finally:
            log.setLevel(level)

    at_hand = not (_is_stored(args.model) or flags.settings_from(args).get("plan"))
    return advise(plan, replan if at_hand and args.replan is not False else None)


def _print(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    print(text.rstrip().encode(encoding, "backslashreplace").decode(encoding))


def _plan(args: argparse.Namespace) -> int:
    from trtsplit.tools.reports.diff import failed_checks
    from trtsplit.tools.reports.text import summary

    baseline = None if args.baseline is None else _read(args.baseline)
    (plan,) = _load(args, args.model)
    _print(plan.to_json() if args.json else summary(plan, _advice(args, plan)))
    sys.stdout.flush()
    limits = args.fail_above_engines, args.fail_below_ops, args.fail_below_flops
    failures = failed_checks(plan, *limits, baseline, args.fail_above_unchecked)
    for failure in failures:
        print(f"check failed: {wording.clean(failure)}.", file=sys.stderr)
    return flags.CHECK_FAILED if failures else 0


def _visualize(args: argparse.Namespace) -> int:
    from trtsplit.tools import reports

    (plan,) = _load(args, args.model)
    suffix = args.output.suffix.lower()
    if suffix.startswith(".htm"):
        text = reports.to_html(plan, Path(args.model).name or args.model, _advice(args, plan))
    else:
        text = reports.to_svg(plan) if suffix == ".svg" else reports.to_dot(plan)
    write_atomically(args.output, text.encode())
    _print(f"{reports.headline(plan)}\nWrote {args.output}")
    return 0


def _explain(args: argparse.Namespace) -> int:
    _print(_load(args, args.model)[0].explain(args.name))
    return 0


def _diff(args: argparse.Namespace) -> int:
    from trtsplit.tools.reports.diff import diff, differ

    if args.other is not None:
        names = (args.model, args.other)
        old, new = _load(args, *names)
    elif _is_stored(args.model):
        raise SettingsError(f"Give a second Plan or a model to compare {args.model} with.")
    else:
        names = (f"{args.model}, fast partitioner", f"{args.model}, global partitioner")
        old, new = (
            plan_model(_with_settings(args, {"use_fast_partitioner": fast}), args.model)
            for fast in (True, False)
        )
    _print(diff(old, new, names))
    return flags.CHECK_FAILED if args.exit_code and differ(old, new) else 0
