"""Torch-TensorRT's own build settings, checked before any slow work starts."""

from __future__ import annotations

import copy
import dataclasses
import logging
import re
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from trtsplit.converters.spans import Choice, Spans
from trtsplit.converters.torch_trt import host, internals
from trtsplit.errors import SettingsError, summary
from trtsplit.partitioners.placement.options import unknown_setting
from trtsplit.partitioners.plan import EDITION

log = logging.getLogger("trtsplit")

_IGNORED = {
    "enabled_precisions": "engines keep the model's own dtypes",
    "use_explicit_typing": "engines keep the model's own dtypes",
    "use_python_runtime": "Torch-TensorRT picks its runtime",
    "debug": "set the level of the 'trtsplit' logger",
    "cache_built_engines": "use cache_dir",
    "reuse_cached_engines": "use cache_dir",
    "engine_cache_dir": "use cache_dir",
    "custom_engine_cache": "use cache_dir",
    "strict": "export the model yourself, and compile the program",
    "enable_resource_partitioning": "use max_engine_bytes",
    "cpu_memory_budget": "use max_engine_bytes",
}
_REFUSED = {
    "strip_engine_weights": "would leave engines that nothing refits. Drop it",
    "version_compatible": (
        "needs TensorRT's lean runtime, which Torch-TensorRT can't load. Drop it, and compile for each version"
    ),
    "enable_cross_compile_for_windows": (
        "isn't supported: a folder runs on the platform that built it. Drop it, and compile on Windows"
    ),
}
#: Older names that Torch-TensorRT still takes: today's name, and whether it means the opposite.
_RENAMED = {
    "truncate_long_and_double": ("truncate_double", False),
    "make_refittable": ("immutable_weights", True),
    "refit": ("immutable_weights", True),
}
_OFFLOAD = "offload_module_to_cpu"
_WHOLE_OR_NONE = ("max_aux_streams", "optimization_level")
_TARGETS = "target_compute_capabilities"
# What TensorRT-RTX builds for when no target is named.
_DEFAULT_TARGETS = ((8, 0), (8, 6), (8, 9), (12, 0), (12, 1))
# These don't change an engine, or reach it only through the graph.
_NOT_IN_ENGINES = frozenset(
    ("device", "timing_cache_path", "lazy_engine_init", "autocast_calibration_dataloader")
)


@dataclasses.dataclass(frozen=True)
class BuildSettings:
    trt: Any  # a CompilationSettings
    targets: tuple[tuple[int, int], ...] = ()  # compute capabilities; empty for the default
    edition: int = EDITION  # that of the stored Plan, if one is being applied
    own_converters: bool = True  # False when Torch-TensorRT will convert without ours
    offload: bool = False  # whether the source model is moved to the CPU first
    #: What the user chose of the dynamic sizes, for each optimization profile. Empty for one of all sizes.
    profiles: tuple[tuple[Choice, ...], ...] = ()
    #: ``profiles`` as worked out for the exported model.
    spans: tuple[Spans, ...] = ()

    @property
    def gpu(self) -> torch.device | None:
        return torch.device("cuda", self.trt.device.gpu_id) if host.has_gpu() else None

    @property
    def counts_on_own_converters(self) -> bool:
        """A Plan of edition 1 was made without them, and its rewrites depend on the verdicts of the time."""
        return self.own_converters and self.edition > 1

    def fingerprint(self) -> str:
        """Equal for settings that build the same engines."""
        values = {field.name: getattr(self.trt, field.name) for field in dataclasses.fields(self.trt)}
        shown = {
            name: sorted(map(str, value)) if isinstance(value, set | frozenset) else str(value)
            for name, value in values.items()
            if name not in _NOT_IN_ENGINES
        }
        shown["profiles"] = repr(self.profiles)
        return repr(
            (shown, self.targets, self.edition, self.own_converters, str(self.trt.device.device_type))
        )


def build_settings(given: Mapping[str, Any], others: Iterable[str] = ()) -> BuildSettings:
    """Check ``given``. ``others`` are our own settings' names, for suggestions. Needs a session."""
    defaults = internals.CompilationSettings()
    known = {field.name for field in dataclasses.fields(defaults)}
    # Torch-TensorRT's default treats any attention bias as a causal mask, which changes values.
    chosen: dict[str, Any] = {"attn_bias_is_causal": False}
    for name, value in given.items():
        if name in _IGNORED:
            if value:
                log.warning("%s has no effect in trtsplit: %s.", name, _IGNORED[name])
        elif name in _RENAMED:
            new, opposite = _RENAMED[name]
            if new in given:
                raise SettingsError(f"{name} is an older name for {new}. Give only {new}.")
            chosen[new] = _checked(name, value, False) != opposite
        elif name in known and name != _TARGETS:
            chosen[name] = _checked(name, value, getattr(defaults, name))
        elif name != _TARGETS:
            raise unknown_setting(name, [*known, *others, _TARGETS])
    for name, problem in _REFUSED.items():
        if chosen.get(name):
            raise SettingsError(f"{name}=True {problem}.")
    offload = chosen.pop(_OFFLOAD, False)
    targets = _targets(given.get(_TARGETS))
    if _TARGETS in known and internals.IS_RTX and (targets or not host.has_gpu()):
        # 2.15 would ask for the current GPU, and refuses a target that TensorRT-RTX has no name for.
        chosen[_TARGETS] = [t for t in targets or _DEFAULT_TARGETS if "SM{}{}".format(*t) in _target_names()]
    try:
        return BuildSettings(internals.CompilationSettings(**chosen), targets, offload=offload)
    except (TypeError, ValueError) as error:
        raise SettingsError(f"Torch-TensorRT refuses the settings: {summary(error)}") from None


def check_buildable(settings: BuildSettings) -> None:
    """Refuse what would make every build fail."""
    if not settings.trt.immutable_weights and not host.has_gpu():
        raise SettingsError(
            "immutable_weights=False needs a GPU, since TensorRT asks CUDA when it builds a refittable engine. "
            "Drop it: compiled.rebuild() takes in new weights."
        )


def for_gpu(settings: BuildSettings, index: int, capability: tuple[int, int]) -> BuildSettings:
    """``settings`` for the GPU ``index``. Unless targets are named, engines are built for that GPU alone."""
    for target in settings.targets:
        if target != capability and "SM{}{}".format(*target) not in _target_names():
            raise SettingsError(f"{_TARGETS}: only a GPU of that kind can build for {target[0]}.{target[1]}.")
    device = copy.copy(settings.trt.device)
    device.gpu_id = index
    trt = copy.copy(settings.trt)
    trt.device = device
    by_default = not internals.IS_RTX or capability in _DEFAULT_TARGETS
    own = () if settings.trt.hardware_compatible and by_default else (capability,)
    return dataclasses.replace(settings, trt=trt, targets=settings.targets or own)


def _target_names() -> list[str]:
    names = dir(internals.trt.ComputeCapability) if internals.IS_RTX else []
    return sorted((name for name in names if name.startswith("SM")), key=lambda name: int(name[2:]))


def _checked(name: str, value: Any, default: Any) -> Any:
    try:
        if name == "device":
            is_current = str(value) == "cuda"  # for which Torch-TensorRT would keep no number
            return internals.to_device(None if is_current else value)
        if name == "engine_capability":
            return internals.engine_capability(value)
    except Exception as error:
        raise SettingsError(f"{name}={value!r} is not valid: {summary(error)}") from None
    kind = int if name in _WHOLE_OR_NONE and value is not None else type(default)
    if kind in (bool, int, str) and type(value) is not kind:
        words = {bool: "True or False", int: "a whole number", str: "text"}[kind]
        raise SettingsError(f"{name} must be {words}, not {value!r}.")
    if name == "optimization_level" and value not in (None, *range(6)):
        raise SettingsError(f"optimization_level must be from 0 to 5, not {value!r}.")
    if kind is int and value < min(default or 0, 0):
        raise SettingsError(f"{name} can't be {value}.")
    return value


def _targets(value: Any) -> tuple[tuple[int, int], ...]:
    if not value:
        return ()
    if not internals.IS_RTX:
        raise SettingsError(f"{_TARGETS} needs TensorRT-RTX; TensorRT builds for the GPU that it runs on.")
    names = _target_names()
    present = [
        "SM{}{}".format(*torch.cuda.get_device_capability(i)) for i in range(torch.cuda.device_count())
    ]
    found = set()
    for item in value if isinstance(value, list | set | tuple) and not _is_pair(value) else [value]:
        digits = re.sub(r"^sm_?|\.", "", "".join(map(str, item)) if _is_pair(item) else str(item).lower())
        if f"SM{digits}" not in (*names, *present):
            choices = ", ".join(f"{name[2:-1]}.{name[-1]}" for name in names)
            raise SettingsError(
                f"{_TARGETS}: TensorRT-RTX can't build for {item!r}. It knows {choices}. "
                "For another GPU, such as an H100 or B200, compile on a host that has one."
            )
        found.add(divmod(int(digits), 10))
    return tuple(sorted(found))


def _is_pair(value: Any) -> bool:
    return isinstance(value, tuple | list) and [type(n) for n in value] == [int, int] and value[1] < 10
