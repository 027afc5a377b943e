"""Builds a split's engines: converts on this thread, builds on others, and builds nothing twice."""

from __future__ import annotations

import logging
import os
from collections.abc import Mapping
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait

from torch import fx
from tqdm import tqdm

from trtsplit.common import process
from trtsplit.common.files import spooled
from trtsplit.converters.engines.bisection import explain_refusals
from trtsplit.converters.engines.cache import EngineCache
from trtsplit.converters.engines.cache_key import Keys
from trtsplit.converters.engines.engine import Engine, Fault
from trtsplit.converters.engines.network import BuilderRefused, ConversionFailed, Network
from trtsplit.converters.torch_trt import internals
from trtsplit.converters.torch_trt.settings import BuildSettings

log = logging.getLogger("trtsplit")


def default_workers() -> int:
    if not internals.IS_RTX:
        return 1  # TensorRT times kernels on the GPU as it builds; parallel builds would skew that
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, 8)


def try_converting(
    segments: Mapping[str, fx.GraphModule], settings: BuildSettings, as_stock: bool
) -> list[Fault]:
    """What would fail in the converters. Builds nothing."""
    faults: list[Fault] = []
    for segment in segments.values():
        try:
            Network(segment, settings, as_stock)
        except ConversionFailed as failure:
            faults += failure.faults
        except BuilderRefused as error:
            faults.append(Fault(segment.graph.output_node().all_input_nodes[0].name, "converter", str(error)))
    return faults


class Builder:
    def __init__(
        self, settings: BuildSettings, cache: EngineCache | None, workers: int | None, progress: bool | None
    ) -> None:
        self.settings, self.cache, self.progress = settings, cache, progress
        self.workers = workers or default_workers()
        self.engines: dict[str, Engine] = {}  # by segment name, after a build with no faults
        self.built = self.cached = 0
        self._by_key: dict[str, Engine] = {}

    def build(self, segments: Mapping[str, fx.GraphModule]) -> list[Fault]:
        """Fill ``engines``, or return what stands in the way."""
        # A build takes the GIL for each line that it logs, so it would stand still while this thread converts.
        with process.quick_switches(), internals.cheap_logging():
            return self._build(segments)

    def _build(self, segments: Mapping[str, fx.GraphModule]) -> list[Fault]:
        make_key = Keys(self.settings)
        keys: dict[str, str] = {}
        faults: list[Fault] = []
        refused: dict[str, str] = {}
        running: dict[Future[Engine], str] = {}
        started: set[str] = set()
        hide = None if self.progress is None else not self.progress
        bar = tqdm(total=len(segments), desc="Building engines", unit="engine", disable=hide, leave=False)

        def collect(keep: int) -> None:
            while len(running) > keep:
                for future in wait(running, return_when=FIRST_COMPLETED).done:
                    name = running.pop(future)
                    try:
                        self._by_key[keys[name]] = future.result()
                        self.built += 1
                    except BuilderRefused as error:
                        refused[name] = str(error)
                    bar.update()

        # Long builds go first, so that none is left running alone at the end.
        order = sorted(segments, key=lambda name: -len(segments[name].graph.nodes))
        pool = ThreadPoolExecutor(self.workers, thread_name_prefix="trtsplit-build")
        try:
            for name in order:
                key = keys[name] = make_key.of(segments[name])
                if key in started or self._recall(key):
                    bar.update()
                    continue
                started.add(key)
                collect(keep=self.workers if self.workers > 1 else 0)  # bounds the networks in memory
                try:
                    network = Network(segments[name], self.settings)
                except ConversionFailed as failure:
                    faults += failure.faults
                except BuilderRefused as error:
                    refused[name] = str(error)
                else:
                    if not faults:  # otherwise the graph is placed again, and this segment may change
                        running[pool.submit(self._finish, key, network)] = name
                    del network
            collect(keep=0)
        except KeyboardInterrupt:
            if busy := sum(future.running() for future in running):
                log.warning(
                    "Interrupted. Waiting for %d running build(s), which TensorRT can't stop ...", busy
                )
            raise
        finally:
            pool.shutdown(cancel_futures=True)
            bar.close()
            if self.cache:
                self.cache.trim([self._by_key[key] for key in set(keys.values()) & self._by_key.keys()])
        faults += explain_refusals(segments, refused, self.settings)
        if not faults:
            self.engines = {name: self._by_key[keys[name]] for name in segments}
            self._by_key = {key: self._by_key[key] for key in keys.values()}
        return faults

    def _recall(self, key: str) -> bool:
        if key not in self._by_key and self.cache and (engine := self.cache.get(key)):
            self._by_key[key] = engine
            self.cached += 1
        return key in self._by_key

    def _finish(self, key: str, network: Network) -> Engine:
        engine = network.build()
        stored = self.cache.put(key, engine) if self.cache else None
        return stored or engine._replace(data=spooled(engine.data))
