"""``torchrun`` and ``torch.multiprocessing.spawn``, whose processes become simulated ranks."""

from __future__ import annotations

import contextlib
import ctypes
import importlib
import io
import multiprocessing.spawn
import pickle
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
import wrapt
from torch.distributed import distributed_c10d as c10d
from torch.utils import _device as default_device

from ...ranks import Job, Rank, Variable, attribute
from .. import state, storage
from . import group, store

_GROUP_TABLES = (
    "_pg_map _pg_names _pg_group_ranks _pg_backend_config _tags_to_pg _pg_to_tag _group_count"
)
_SHARING_MODULES = ("multiprocessing.", "torch.multiprocessing.")
_SYMMETRIC_TABLES = ("_group_name_to_store", "_group_name_to_workspace_tensor", "_backend_streams")


def torchrun(size: int, program: Callable[[], object]) -> int:
    """Run ``program`` as each rank of one node. Returns the exit status."""

    def environment(rank: int) -> dict[str, str]:
        numbers = {
            **dict.fromkeys(("RANK", "LOCAL_RANK", "ROLE_RANK"), rank),
            **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"), size),
            **dict.fromkeys(("GROUP_RANK", "TORCHELASTIC_RESTART_COUNT"), 0),
            "GROUP_WORLD_SIZE": 1,
            "MASTER_PORT": 29500,
        }
        names = {"MASTER_ADDR": "localhost", "ROLE_NAME": "default", "TORCHELASTIC_RUN_ID": "none"}
        return {name: str(number) for name, number in numbers.items()} | names

    if (failed := _run(size, lambda _rank: program(), environment)) is None:
        return 0
    if size > 1 and state.runtime.log is not None:
        state.runtime.log.tell(
            f"rank {failed.index} failed, and any rank that waited for it was stopped"
        )
    status = getattr(failed.failure, "code", 1)
    return status if isinstance(status, int) else 1


def _start_processes(original: Any, _instance: None, args: Any, kwargs: Any) -> Any:
    """With several GPUs, the processes that a program spawns and joins are its ranks."""

    def bind(
        fn: Any, args: Any = (), nprocs: int = 1, join: bool = True, *_: Any, **__: Any
    ) -> Any:
        return fn, args, nprocs, join

    function, arguments, size, join = bind(*args, **kwargs)
    if state.runtime.system.gpus == 1 or size == 1 or not join or Job.running is not None:
        return original(*args, **kwargs)
    pickler, main = _Pickler(), sys.modules["__main__"]
    pickler.dump((function, arguments))

    def child(rank: int) -> object:
        sys.modules["__main__"] = main
        if getattr(function, "func", function).__module__ == "__main__":
            sys.modules["__main__"] = type(main)("__main__")
            multiprocessing.spawn.import_main_path(main.__file__ or "")
        own_function, own_arguments = pickler.load()
        return own_function(rank, *own_arguments)

    if (failed := _run(size, child, lambda _rank: {})) is None:
        return None
    text = "".join(traceback.format_exception_only(failed.failure))
    message = f"Process {failed.index} terminated with the following error:\n{text}"
    raise torch.multiprocessing.ProcessRaisedException(message, failed.index, 0)


class _Pickler(pickle.Pickler):
    """Copies all but what processes share, such as a queue or a tensor in shared or GPU memory."""

    def __init__(self) -> None:
        self._file = io.BytesIO()
        self._shared: list[object] = []
        super().__init__(self._file)

    def persistent_id(self, value: Any) -> int | None:
        if isinstance(value, torch.Tensor):
            shared = storage.allocation_of(value) is not None or value.is_shared()
        else:
            is_raw_memory = isinstance(value, ctypes.Array | ctypes._SimpleCData | ctypes.Structure)
            shared = is_raw_memory or type(value).__module__.startswith(_SHARING_MODULES)
        if not shared:
            return None
        self._shared.append(value)
        return len(self._shared) - 1

    def load(self) -> Any:
        shared = self._shared

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, index: int) -> object:
                return shared[index]

        return Unpickler(io.BytesIO(self._file.getvalue())).load()


def _run(
    size: int, program: Callable[[int], object], environment: Callable[[int], Mapping[str, str]]
) -> Rank | None:
    # Its defaults are the default group at the time of its import, which must be no rank's.
    importlib.import_module("torch.distributed.nn.functional")
    rendezvous = importlib.import_module("torch.distributed.rendezvous")
    with contextlib.ExitStack() as stack:
        for owner in dist, rendezvous:
            for kind in store.TCPStore, store.FileStore:
                stack.enter_context(mock.patch.object(owner, kind.__name__, kind))
        stack.enter_context(mock.patch.object(c10d, "ProcessGroupGloo", group.Group))
        stack.enter_context(mock.patch.object(torch.library, "custom_op", _custom_op))
        return Job(state.runtime, size).run(program, environment, list(_variables()))


def _variables() -> Iterator[Variable]:
    """torch's globals that differ between ranks."""
    symmetric = importlib.import_module("torch.distributed._symmetric_memory")
    for owner, names in (c10d, _GROUP_TABLES.split()), (symmetric, _SYMMETRIC_TABLES):
        yield from (attribute(owner, name, lambda value: type(value)()) for name in names)
    yield from (attribute(c10d, name) for name in ("_backend", "_default_pg_init_method"))
    yield attribute(c10d._world, "__dict__", lambda _fields: vars(type(c10d._world)()))
    yield Variable(lambda: None, _register_groups)
    yield Variable(torch.get_default_dtype, torch.set_default_dtype)
    yield attribute(default_device, "CURRENT_DEVICE")
    yield _random_state(torch.default_generator)
    if (log := state.runtime.log) is not None:
        yield attribute(log, "collected")


def _register_groups(_value: None) -> None:
    c10d._unregister_all_process_groups()
    for each, name in c10d._pg_names.items():
        c10d._register_process_group(name, each)


def _random_state(generator: torch.Generator) -> Variable:
    def fresh(_state: object) -> torch.Tensor:
        (other := torch._C.Generator()).seed()
        return other.get_state()

    unseen = state.underneath()
    return Variable(unseen(generator.get_state), unseen(generator.set_state), unseen(fresh))


_define_op = torch.library.custom_op


def _custom_op(name: str, fn: Any = None, /, **options: Any) -> Any:
    """torch has one table of ops, so the ranks share one op, which calls each rank's function."""
    if fn is None:
        return lambda function: _custom_op(name, function, **options)
    if (job := Job.running) is None:
        return _define_op(name, fn, **options)
    functions = job.shared.setdefault(("functions", name), {})
    functions[job.rank] = fn
    if len(functions) == 1:
        own = wrapt.FunctionWrapper(
            fn, lambda first, _, a, k: functions.get(job.rank, first)(*a, **k)
        )
        job.shared["op", name] = _define_op(name, own, **options)
    return job.shared["op", name]


def _keep_meshes_apart(original: Any, mesh: Any, args: Any, kwargs: Any) -> None:
    """DTensor caches results by mesh. This is how torch tells apart the meshes of its threads."""
    original(*args, **kwargs)
    if Job.running is not None:
        mesh._thread_id, mesh._hash = Job.running.rank.index, None


def install() -> None:
    spawn = importlib.import_module("torch.multiprocessing.spawn")
    wrapt.wrap_function_wrapper(spawn, "start_processes", _start_processes)
    torch.multiprocessing.start_processes = spawn.start_processes
    wrapt.wrap_function_wrapper(dist.DeviceMesh, "__init__", _keep_meshes_apart)
