"""Triton's autotuner, whose trial runs are what checks each configuration of a kernel."""

from __future__ import annotations

import contextlib
import os
import random
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import TYPE_CHECKING, Any

import triton
import wrapt
from triton.runtime import _async_compile

if TYPE_CHECKING:
    from ....sink import Sink

_PROGRESS_SECONDS = 3.0


class _Progress:
    """Says, every few seconds, how far the autotuning of a kernel has come."""

    def __init__(self, name: str, verb: str, total: int, sink: Sink) -> None:
        self._text = f"autotuning {name}: {verb} {{}} of {total} configurations"
        self._sink, self._done, self._shown = sink, 0, time.monotonic()

    def step(self) -> None:
        self._done += 1
        if time.monotonic() - self._shown >= _PROGRESS_SECONDS:
            self._shown = time.monotonic()
            self._sink.tell(self._text.format(self._done))


class _Tuning:
    """One search for the best configuration, with one call's arguments."""

    def __init__(self, tuner: Any, arguments: dict[str, Any], sink: Sink) -> None:
        self._tuner, self._arguments, self._sink = tuner, arguments, sink
        self._name = tuner.base_fn.__name__

    def sample(self, configs: Sequence[Any], count: int, seed: int) -> list[Any]:
        """``count`` of the configurations that fit the GPU, in their own order."""
        untried = random.Random(f"{seed} {self._name}").sample(configs, len(configs))
        kept: list[Any] = []
        while untried and len(kept) < count:
            batch, untried = untried[: count - len(kept)], untried[count - len(kept) :]
            self.compile(batch)
            kept += filter(self._fits, batch)
        if untried:
            self._sink.leave_out(len(untried))
            self._sink.tell(
                f"autotuning {self._name}: {len(untried)} of {len(configs)} configurations are "
                "left out, and not checked"
            )
        return sorted(kept or configs, key=configs.index)

    def compile(self, configs: Sequence[Any]) -> None:
        """Fill Triton's cache on all cores. An error comes again when its configuration runs."""
        with (
            ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool,
            triton.AsyncCompileMode(pool, ignore_errors=True) as mode,
        ):
            try:
                for config in configs:
                    with contextlib.suppress(Exception):
                        self._kernel(config)
                progress = _Progress(self._name, "compiled", len(mode.raw_futures), self._sink)
                for _ in as_completed(mode.raw_futures):
                    progress.step()
            except KeyboardInterrupt:
                for future in mode.raw_futures:
                    future.cancel()
                mode.raw_futures.clear()
                raise

    def _kernel(self, config: Any) -> Any:
        tuner, arguments = self._tuner, {**self._arguments, **config.all_kwargs()}
        if config.pre_hook:  # It may set a tensor descriptor's block, which is part of its type.
            config.pre_hook({**tuner.nargs, **arguments})
        return tuner.fn.run(*tuner.nargs.values(), **{**arguments, "warmup": True})

    def _fits(self, config: Any) -> bool:
        try:
            self._kernel(config)._init_handles()
        except (
            triton.OutOfResources,
            triton.runtime.errors.PTXASError,
            triton.compiler.errors.CompileTimeAssertionFailure,
        ):
            return False
        return True


def install(sink: Sink, seed: int, max_configs: int | None) -> None:
    @wrapt.patch_function_wrapper(triton.runtime.Autotuner, "prune_configs")
    def prune(original: Callable[..., Any], tuner: Any, args: Any, kwargs: Any) -> Any:
        configs = list(original(*args, **kwargs))
        tuning = _Tuning(tuner, args[0] if args else kwargs["kwargs"], sink)
        if len(configs) > 1 and _async_compile.active_mode.get() is None:
            if max_configs is not None and len(configs) > max_configs:
                configs = tuning.sample(configs, max_configs, seed)
            else:
                tuning.compile(configs)
        tuner._tirx_sync_progress = _Progress(tuner.base_fn.__name__, "checked", len(configs), sink)
        return configs

    @wrapt.patch_function_wrapper(triton.runtime.Autotuner, "_bench")
    def bench(original: Callable[..., Any], tuner: Any, args: Any, kwargs: Any) -> Any:
        times = original(*args, **kwargs)
        if progress := getattr(tuner, "_tirx_sync_progress", None):  # A subclass may prune itself.
            progress.step()
        return times

    # The autotuner's files would hand instruction counts to a real GPU as timings, or skip runs.
    triton.runtime.Autotuner.check_disk_cache = lambda _self, _key, _configs, tune: tune()
