"""The commands that compile a model: ``compile``, ``export`` and ``verify``, and the dry run behind the reports."""

from __future__ import annotations

import argparse
import contextlib
import logging
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import trtsplit
from trtsplit.common import process
from trtsplit.storage.manifest import check_destination, check_pt2_destination
from trtsplit.tools.cli import flags
from trtsplit.tools.cli.flags import CHECK_FAILED

if TYPE_CHECKING:
    from trtsplit.tools.cli.models import Source

MODEL_HELP = "a .pt2, file.py:function, module:function, torchvision:NAME, timm:NAME or hf:NAME"


def add_commands(commands: Any) -> None:
    parser = commands.add_parser("compile", help="build a model's engines and save one folder to ship")
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    parser.add_argument("-o", "--output", metavar="DIR", help="the folder to write")
    parser.add_argument("--pt2", metavar="FILE", help="a .pt2 to write, for Torch-TensorRT without trtsplit")
    parser.add_argument("--dryrun", action="store_true", help="place the model, but build and write nothing")
    parser.add_argument(
        "--no-engine-weights", action="store_true", help="leave out the PyTorch copy of the engines' weights"
    )
    flags.add_model_flags(parser)
    flags.add_build_flags(parser)
    parser.set_defaults(run=_compile)

    parser = commands.add_parser("export", help="write a saved folder as a .pt2 for Torch-TensorRT")
    parser.add_argument("folder", metavar="DIR", help="a saved folder")
    parser.add_argument("--pt2", metavar="FILE", required=True, help="the file to write")
    parser.add_argument(
        "--import",
        dest="imports",
        metavar="MODULE",
        action="append",
        default=[],
        help="a module or file.py to import first, for custom ops",
    )
    parser.set_defaults(run=_export)

    parser = commands.add_parser("verify", help="compare a compiled model with eager, segment by segment")
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    parser.add_argument(
        "folder", metavar="DIR", nargs="?", help="a saved folder; without one, MODEL is compiled now"
    )
    parser.add_argument("--rtol", type=float, help="relative tolerance (default: by dtype)")
    parser.add_argument(
        "--atol", type=float, help="absolute tolerance (default: by dtype and each tensor's scale)"
    )
    parser.add_argument(
        "--no-networks", action="store_true", help="don't evaluate the engines' networks on the CPU"
    )
    parser.add_argument(
        "--fallback-backend", choices=["eager", "inductor"], help="what runs the PyTorch segments"
    )
    flags.add_model_flags(parser)
    flags.add_build_flags(parser)
    parser.set_defaults(run=_verify)


@contextlib.contextmanager
def _source(args: argparse.Namespace, model: str, tensorrt: bool = True) -> Iterator[Source]:
    """The user's code runs in a session, so it may import Torch-TensorRT, and its prints stay off stdout."""
    from trtsplit.converters.torch_trt import host
    from trtsplit.tools.cli.models import import_module, load_source

    session = host.session() if tensorrt or host.is_installed() else contextlib.nullcontext()
    # This logs a trace for an error that it then raises.
    silenced = process.replaced(
        logging.getLogger("torch._subclasses.fake_tensor"), "disabled", not args.verbose
    )
    with contextlib.redirect_stdout(sys.stderr), session, silenced:
        for place in args.imports:
            import_module(place)
        yield load_source(model, args.input, args.dynamic, not args.random_weights)


def _compiled(args: argparse.Namespace, source: Source, **extra: Any) -> trtsplit.CompiledModel:
    from trtsplit.pipeline.compile import compile_for

    settings = flags.settings_from(args)
    if getattr(args, "no_cache", True):
        settings.pop("cache_dir", None)
    else:
        settings.setdefault(
            "cache_dir", Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "trtsplit"
        )
    settings.setdefault("progress", False if args.quiet else None)
    return compile_for(
        source.model, source.args, source.kwargs, source.dynamic_shapes, settings | extra, source.profiles
    )


def plan_model(args: argparse.Namespace, model: str) -> trtsplit.Plan:
    """The Plan of the model that ``model`` names, under the flags of ``flags.add_model_flags``."""
    with _source(args, model) as source:
        return _compiled(args, source, dryrun=True).plan


def _compile(args: argparse.Namespace) -> int:
    from trtsplit.tools.reports import headline

    if args.dryrun:
        print(headline(plan_model(args, args.model)))
        return 0
    if args.output is None and args.pt2 is None:
        raise trtsplit.SettingsError(
            "Name the folder to write with -o DIR or a file with --pt2, or pass --dryrun."
        )
    if args.output is not None:
        check_destination(Path(args.output))  # before the slow part
    if args.pt2 is not None:
        check_pt2_destination(Path(args.pt2))
    with _source(args, args.model) as source:
        compiled = _compiled(args, source)
    if args.output is not None:
        compiled.save(args.output, engine_weights=not args.no_engine_weights)
    if args.pt2 is not None:
        compiled.save_pt2(args.pt2)
    stats, size = compiled.stats, sum(map(len, compiled.engines.values()))
    phases = ", ".join(
        f"{key.removesuffix('_seconds')} {s:.1f} s" for key, s in stats.items() if "_seconds" in key
    )
    print(headline(compiled.plan))
    print(
        f"Built {stats['built']} engine(s) and took {stats['cached']} from the cache: {size / 1e6:.1f} MB ({phases})."
    )
    print(f"Saved to {' and '.join(filter(None, (args.output, args.pt2)))}")
    return 0


def _export(args: argparse.Namespace) -> int:
    from trtsplit.converters.torch_trt import host
    from trtsplit.tools.cli.models import import_module

    check_pt2_destination(Path(args.pt2))
    with contextlib.redirect_stdout(sys.stderr), host.session():
        for place in args.imports:
            import_module(place)
    trtsplit.load(args.folder).save_pt2(args.pt2)
    print(f"Saved to {args.pt2}")
    return 0


def _verify(args: argparse.Namespace) -> int:
    if args.folder and (unused := flags.settings_from(args)):
        raise trtsplit.SettingsError(
            f"{args.folder} is compiled already, so {', '.join(unused)} can't apply to it."
        )
    with _source(args, args.model, tensorrt=not args.folder) as source:
        if args.folder:
            compiled = trtsplit.load(args.folder, fallback_backend=args.fallback_backend)
        else:
            compiled = _compiled(args, source, fallback_backend=args.fallback_backend)
        result = trtsplit.verify(
            compiled,
            source.model,
            source.args,
            source.kwargs,
            rtol=args.rtol,
            atol=args.atol,
            networks=not args.no_networks,
        )
    print(result)
    return 0 if result else CHECK_FAILED
