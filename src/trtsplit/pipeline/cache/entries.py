"""Keeping a compile's result, and making it again from the model's current weights.

An entry holds no weight. It names each tensor of the split graph as a weight of the program or as an
output of the folding recipe, and engines are then found, or built, by their own keys.
"""

from __future__ import annotations

import contextlib
import json
import logging
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import torch

from trtsplit.common import process
from trtsplit.common import torch_private as private
from trtsplit.converters.checking.calls import is_checked_by_value, is_operand
from trtsplit.converters.engines.cache import EngineCache
from trtsplit.converters.engines.fingerprints import tensor_digest
from trtsplit.converters.lowering import folding
from trtsplit.converters.lowering.lower import Lowered
from trtsplit.errors import FolderError, summary
from trtsplit.partitioners.analysis.values import raw_bytes
from trtsplit.partitioners.plan import Plan
from trtsplit.pipeline import stages
from trtsplit.pipeline.cache import node_meta
from trtsplit.pipeline.cache.keys import Uncacheable, key_of
from trtsplit.pipeline.export import gpu_of
from trtsplit.pipeline.stages import Request, Source
from trtsplit.runtime.parts import Parts
from trtsplit.storage import description, graph_json

log = logging.getLogger("trtsplit")

_KIND = "compile"
#: The most bytes of constants that rewrites made, which an entry holds itself.
_MAX_HELD = 64 << 20


class Recalled(NamedTuple):
    """``parts`` has no engines yet. ``warnings`` are those that the compile gave."""

    parts: Parts
    warnings: list[str]


class Entry:
    """The place in the cache of one compile. With no cache, or no key, it is empty and keeps nothing."""

    def __init__(self, cache: EngineCache | None, source: Source, request: Request) -> None:
        self._cache, self._source, self._request = cache, source, request
        self._warnings: list[str] = []
        try:
            self._key = key_of(source, request) if cache else ""
        except Uncacheable as why:
            log.debug("Only the engines of this compile are cached: %s.", why)
            self._cache = None

    def recall(self, state: Mapping[str, torch.Tensor]) -> Recalled | None:
        found = self._cache.read(self._key, _KIND) if self._cache else None
        try:
            return found and self._restore(*found, state)
        except Exception as error:  # it passed its checksum, so an op that it names may be gone
            log.debug("The cached compile can't be used: %s", summary(error), exc_info=True)
            return None

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        """Note this thread's warnings, to give them again on a hit. The cache's own come by themselves."""

        def note(record: logging.LogRecord) -> bool:
            if record.levelno == logging.WARNING and record.module != "cache":
                self._warnings.append(record.getMessage())
            return True

        with process.filtering_log(note):
            yield

    def keep(self, parts: Parts, lowered: Lowered) -> None:
        if self._cache is None:
            return
        try:
            text, held = self._describe(parts, lowered)
        except (Uncacheable, FolderError) as why:
            log.debug("Only the engines of this compile are cached: %s", why)
            return
        self._cache.write(self._key, _KIND, len(text), text + held)
        self._cache.trim()

    def _describe(self, parts: Parts, lowered: Lowered) -> tuple[bytes, bytes]:
        if lowered.recipe is None:
            raise Uncacheable(lowered.unrepeatable)
        data, tensors = description.describe(parts)
        reads = {
            node: private.fetch(lowered.gm, node.target)
            for node in lowered.gm.graph.find_nodes(op="get_attr")
        }
        names = {id(tensor): node.target for node, tensor in reads.items()}
        made = [tensor for tensor in tensors.values() if id(tensor) not in names]
        if sum(tensor.nbytes for tensor in made) > _MAX_HELD:
            raise Uncacheable("rewrites made large constants")
        # A rewrite computes its constants from those that its node reads; inside a body, from any.
        healed = {entry.node for entry in parts.plan.healed if made}
        used = {
            node.target: tensor_digest(tensor)
            for node, tensor in reads.items()
            if isinstance(tensor, torch.Tensor)
            and (
                (made and (parts.plan.bodies or not healed))
                or any(user.name in healed for user in node.users)
            )
        }
        operands = {node.target for node in reads if is_operand(node)}
        checked = {
            node.target: [node.target in operands, _as_checked(tensor, node.target in operands)]
            for node, tensor in reads.items()
            if parts.plan.checked and isinstance(tensor, torch.Tensor) and node.target not in parts.state
        }
        entry = {
            "parts": data,
            "built_with": [parts.versions, parts.platform, parts.targets],
            "plan": parts.plan.to_json(),
            "meta": node_meta.encode(parts.split),
            "recipe": graph_json.encode_graph(
                lowered.recipe, parts.home, lambda name, _: name, weights=False
            ),
            "tensors": {key: names.get(id(tensor)) for key, tensor in tensors.items()},
            "devices": [str(tensor.device) for tensor in made],
            "made_from": used,
            "checked": checked,
            "warnings": self._warnings,
        }
        return json.dumps(entry).encode(), b"".join(raw_bytes(tensor).numpy().tobytes() for tensor in made)

    def _restore(self, length: int, body: memoryview, kept: Mapping[str, torch.Tensor]) -> Recalled | None:
        entry, source = json.loads(bytes(body[:length])), self._source
        data, weights = entry["parts"], source.weights
        home = gpu_of(source.program)
        recipe = graph_json.decode_graph(entry["recipe"], home, {})
        state = stages.state_of(data["state"], weights, kept)
        known = {**weights, **folding.run(recipe, weights), **state}
        if any(tensor_digest(known[name]) != digest for name, digest in entry["made_from"].items()):
            return None
        if any(_as_checked(known[name], operand) != was for name, (operand, was) in entry["checked"].items()):
            return None
        tensors, start, devices = {}, length, iter(entry["devices"])
        for key, name in entry["tensors"].items():
            if name is None:
                form = data["tensors"][key]
                tensor = torch.empty(form["shape"], dtype=graph_json.decode(form["dtype"]), device="cpu")
                raw_bytes(tensor).numpy().data[:] = body[start : start + tensor.nbytes]
                start += tensor.nbytes
            tensors[key] = tensor.to(next(devices)) if name is None else known[name]
        versions, platform, targets = entry["built_with"]
        plan = Plan.from_json(entry["plan"])
        parts = description.assemble(
            data, plan, tensors, {}, home, versions=versions, platform=platform, targets=tuple(targets)
        )
        node_meta.restore(parts.split, entry["meta"])
        # The program has the classes of the inputs and outputs themselves, which JSON can only name.
        in_spec, out_spec = source.program.call_spec
        signature = replace(parts.signature, in_spec=in_spec, out_spec=out_spec)
        private.use_nested_calls(parts.split.graph, signature.names, in_spec, out_spec)
        parts = replace(parts, signature=signature, **source.fields(state))
        return Recalled(parts, entry["warnings"])


def _as_checked(tensor: torch.Tensor, operand: bool) -> str:
    """What the value checks saw of a constant: nothing, if it is an ordinary weight."""
    return tensor_digest(tensor) if is_checked_by_value(tensor, operand) else ""
