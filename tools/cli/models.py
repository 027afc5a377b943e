"""What the MODEL argument names: a .pt2, a function, or a model from torchvision, timm or Hugging Face."""

from __future__ import annotations

import difflib
import importlib
import importlib.util
import logging
import math
import sys
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.export import Dim, ExportedProgram

from trtsplit.common.torch_private import pytree, unlifted
from trtsplit.converters.spans import Choice
from trtsplit.converters.torch_trt.host import quiet
from trtsplit.errors import MissingExtraError, ModelError, SettingsError, summary
from trtsplit.runtime.signature import Signature
from trtsplit.tools.cli.flags import DynamicFlag, InputFlag

log = logging.getLogger("trtsplit")

MAX_INPUT_ELEMENTS = 1 << 31
_FORMS = "a .pt2 file, file.py:function, module:function, torchvision:NAME, timm:NAME or hf:NAME"
_RETURNS = "(model, args), (model, args, kwargs), (model, args, kwargs, dynamic_shapes) or an ExportedProgram"


class Source(NamedTuple):
    model: nn.Module | ExportedProgram
    args: tuple[Any, ...] | None = None
    kwargs: Mapping[str, Any] | None = None
    dynamic_shapes: Any = None
    profiles: tuple[tuple[Choice, ...], ...] = ()


def load_source(
    text: str, inputs: Sequence[InputFlag] = (), dynamic: Sequence[DynamicFlag] = (), pretrained: bool = True
) -> Source:
    log.info("Loading %s ...", text)
    place, _, name = text.rpartition(":")
    hub, _, hub_name = text.partition(":")
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)  # so that random weights and inputs are the same in each run, and cache
        if hub in _HUBS and hub_name:
            if not inputs:
                example = "input_ids=2x16:int64" if hub == "hf" else "1x3x224x224"
                raise ModelError(f"{text} needs its input shapes, such as --input {example}.")
            source = Source(_from_hub(hub, hub_name, pretrained))
        elif text.endswith(".pt2"):
            source = Source(_from_archive(Path(text)))
        elif place and name.replace(".", "_").isidentifier():
            source = _from_function(place, name)
        else:
            hint = (
                f" Name the function that returns the model: {text}:FUNCTION." if text.endswith(".py") else ""
            )
            raise ModelError(f"Can't tell what {text!r} is. MODEL is {_FORMS}.{hint}")
        if isinstance(source.model, ExportedProgram):
            if dynamic:
                raise SettingsError("An exported program's shapes are fixed; --dynamic can't change them.")
            source = Source(source.model, *(source.model.example_inputs or ()))
        if inputs:
            made = [(flag.name, _example(flag)) for flag in inputs]
            source = source._replace(
                args=tuple(t for n, t in made if not n), kwargs={n: t for n, t in made if n}
            )
            if isinstance(source.model, ExportedProgram):  # its shapes are fixed, so the inputs must fit them
                Signature.of(unlifted(source.model), source.model).flatten(
                    source.args or (), source.kwargs or {}
                )
    if source.args is None and not source.kwargs and not isinstance(source.model, ExportedProgram):
        raise ModelError(f"{text} gives no example inputs. Return {_RETURNS}, or pass --input.")
    return _with_dynamic_shapes(source, dynamic) if dynamic else source


def _from_archive(path: Path) -> ExportedProgram:
    if not path.is_file():
        raise ModelError(f"{path} doesn't exist.")
    fix = "Write it with torch.export.save, and import the modules of its custom ops with --import."
    if not zipfile.is_zipfile(path):
        raise ModelError(
            f"{path} is not a .pt2 archive, or is truncated. Write it again with torch.export.save."
        )
    try:
        with zipfile.ZipFile(path) as archive:
            if damaged := archive.testzip():  # torch's own reader skips the checksums
                raise zipfile.BadZipFile(f"{damaged} is corrupt")
        with quiet(logging.WARNING):  # torch logs a trace before it raises
            return torch.export.load(path)
    except Exception as error:
        raise ModelError(f"Can't read {path} ({summary(error.__context__ or error)}). {fix}") from error


def import_module(place: str) -> Any:
    """Import ``file.py`` or a module name, with the user's folder on the path as ``python`` would have it."""
    path = Path(place)
    if place.endswith(".py") and not path.is_file():
        raise ModelError(f"{place} doesn't exist.")
    folder = str(path.resolve().parent if place.endswith(".py") else Path.cwd())
    if folder not in sys.path:
        sys.path.insert(0, folder)
    try:
        if not place.endswith(".py"):
            return importlib.import_module(place)
        known = sys.modules.get(path.stem)
        if known is not None and Path(getattr(known, "__file__", None) or "").resolve() == path.resolve():
            return known
        name = (
            path.stem
            if known is None and "." not in path.stem
            else f"_trtsplit_{path.stem.replace('.', '_')}"
        )
        spec: Any = importlib.util.spec_from_file_location(name, path.resolve())
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module
    except Exception as error:
        raise ModelError(f"Can't import {place}: {summary(error)}") from error


def _from_function(place: str, name: str) -> Source:
    found = import_module(place)
    for step in name.split("."):
        if not hasattr(found, step):
            raise ModelError(f"{place} has no {name}.{_suggest(step, dir(found))}")
        found = getattr(found, step)
    try:
        result = found if isinstance(found, nn.Module) else found()
    except Exception as error:
        raise ModelError(f"{place}:{name} failed: {summary(error)}") from error
    model, *rest = result if isinstance(result, tuple | list) and result else [result]
    if not isinstance(model, nn.Module | ExportedProgram) or len(rest) > 3:
        raise ModelError(f"{place}:{name} must return {_RETURNS}, not {type(result).__name__}.")
    if len(rest) == 1 and isinstance(rest[0], Mapping):
        rest = [(), rest[0]]
    if rest:
        rest[0] = tuple(rest[0]) if isinstance(rest[0], tuple | list) else (rest[0],)
    if len(rest) > 1 and not isinstance(rest[1], Mapping | None):
        raise ModelError(f"{place}:{name} must return {_RETURNS}; its kwargs are a {type(rest[1]).__name__}.")
    return Source(model, *rest)


def _suggest(name: str, known: Sequence[str]) -> str:
    close = difflib.get_close_matches(name, known, n=1)
    return f" Did you mean {close[0]}?" if close else ""


def _torchvision(library: Any, name: str, pretrained: bool) -> nn.Module:
    if name not in (known := library.models.list_models()):
        raise ModelError(f"torchvision has no model {name}.{_suggest(name, known)}")
    return library.models.get_model(name, weights="DEFAULT" if pretrained else None)


def _timm(library: Any, name: str, pretrained: bool) -> nn.Module:
    if ":" not in name and not library.is_model(name):
        raise ModelError(f"timm has no model {name}.{_suggest(name, library.list_models())}")
    return library.create_model(name, pretrained=pretrained)


def _transformers(library: Any, name: str, pretrained: bool) -> nn.Module:
    """The architecture that the checkpoint names, with its head, and without a key-value cache."""
    library.logging.set_verbosity_error()
    library.logging.disable_progress_bar()
    config = library.AutoConfig.from_pretrained(name)
    config.use_cache = False
    kind = getattr(library, (config.architectures or [""])[0], None)
    if pretrained:
        return (kind or library.AutoModel).from_pretrained(name, config=config)
    return kind(config) if kind else library.AutoModel.from_config(config)


_HUBS = {
    "torchvision": ("torchvision", _torchvision),
    "timm": ("timm", _timm),
    "hf": ("transformers", _transformers),
}


def _from_hub(hub: str, name: str, pretrained: bool) -> nn.Module:
    package, make = _HUBS[hub]
    try:
        library = importlib.import_module(package)
    except ImportError as error:
        raise MissingExtraError(
            f'{hub}: models need {package}. Run pip install ".[models]" in the checkout.'
        ) from error
    try:
        return make(library, name, pretrained).eval()
    except ModelError:
        raise
    except Exception as error:
        fix = "Check the name and the network" + (
            ", or pass --random-weights." if pretrained and hub != "hf" else "."
        )
        raise ModelError(f"Can't load {hub}:{name} ({summary(error)}). {fix}") from error


def _example(flag: InputFlag) -> torch.Tensor:
    """Normal floats; ones for masks; small ids for other integers."""
    is_mask = "mask" in flag.name
    name = flag.dtype or (
        "int64" if flag.name.endswith("_ids") or flag.name == "attention_mask" else "float32"
    )
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise SettingsError(f"--input: {name!r} is not a dtype. Try float32, float16, int64 or bool.")
    if math.prod(flag.shape) > MAX_INPUT_ELEMENTS:
        raise SettingsError(f"--input: an example may have at most {MAX_INPUT_ELEMENTS:,} elements.")
    if is_mask or dtype == torch.bool:
        return torch.ones(flag.shape, dtype=dtype)
    if dtype.is_floating_point or dtype.is_complex:
        return torch.randn(flag.shape).to(dtype)
    return torch.randint(1 if "type" in flag.name else 100, flag.shape, dtype=dtype)


def _with_dynamic_shapes(source: Source, flags: Sequence[DynamicFlag]) -> Source:
    """Flags with the same dimension and range share one symbol, unless the examples' sizes differ."""
    tensors = {str(i): arg for i, arg in enumerate(source.args or ())} | dict(source.kwargs or {})
    tensors = {name: t for name, t in tensors.items() if isinstance(t, torch.Tensor)}
    shapes = torch.export.ShapesCollection()
    symbols: dict[tuple[int, ...], Any] = {}
    chosen: dict[str, dict[int, Any]] = {}
    position = {
        id(leaf): i for i, leaf in enumerate(pytree.tree_leaves((source.args or (), source.kwargs or {})))
    }
    choices = []
    for name, dim, least, most, optimal in flags:
        targets = [key for key, t in tensors.items() if name in ("", key) and dim < t.ndim]
        if not targets:
            raise SettingsError(
                f"--dynamic: no input {name} has a dimension {dim}. The inputs are {', '.join(tensors)}."
            )
        for key in targets:
            size = tensors[key].shape[dim]
            if not max(least, 2) <= size <= most:
                raise SettingsError(
                    f"--dynamic: dimension {dim} of the input {key} is {size} in the example; it must be from "
                    f"{max(least, 2)} to {most}, since export takes sizes 0 and 1 for constants."
                )
            if (dim, least, most, size) not in symbols:
                symbols[dim, least, most, size] = Dim(f"dim{dim}_{len(symbols)}", min=least, max=most)
            chosen.setdefault(key, {})[dim] = symbols[dim, least, most, size]
            if optimal is not None:
                choices.append(Choice(position[id(tensors[key])], dim, optimal=optimal))
    for key, dims in chosen.items():
        shapes[tensors[key]] = dims
    return source._replace(dynamic_shapes=shapes, profiles=(tuple(choices),) if choices else ())
