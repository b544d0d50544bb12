"""The key-value store through which simulated ranks find each other. It opens no socket."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch.distributed as dist

from ....core.system import Launches
from ...ranks import Job


class Store(dist.Store):
    """Stores of one ``name`` share their values.

    A rank that reads a value has waited for all that its writer had waited for.
    """

    def __init__(self, name: object) -> None:
        super().__init__()
        assert Job.running is not None
        self._job = job = Job.running
        self._values: dict[str, tuple[bytes, Launches]] = job.shared.setdefault(("store", name), {})
        job.shared[self] = None  # torch's C++ does not keep the Python object alive.

    def set(self, key: str, value: str | bytes) -> None:
        self._values[key] = _bytes(value), self._job.rank.host.known()

    def get(self, key: str) -> bytes:
        self.wait([key])
        return self._values[key][0]

    def add(self, key: str, amount: int) -> int:
        self._job.pause()  # Ranks poll counters.
        total = amount + (int(self.get(key)) if key in self._values else 0)
        self.set(key, str(total))
        return total

    def compare_set(self, key: str, expected: str | bytes, desired: str | bytes) -> bytes:
        self._job.pause()
        if (self.get(key) if key in self._values else b"") == _bytes(expected):
            self.set(key, desired)
        return self.get(key) if key in self._values else _bytes(expected)

    def check(self, keys: Sequence[str]) -> bool:
        self._job.pause()
        if found := self._has(keys):
            self.wait(keys)
        return found

    def wait(self, keys: Sequence[str], _timeout: object = None) -> None:
        self._job.wait(functools.partial(self._has, keys), f"{', '.join(keys)} in a store")
        for key in keys:
            self._job.rank.host.learn(self._values[key][1])

    def delete_key(self, key: str) -> bool:
        return self._values.pop(key, None) is not None

    def num_keys(self) -> int:
        return len(self._values)

    def _has(self, keys: Sequence[str]) -> bool:
        return all(key in self._values for key in keys)


class TCPStore(Store):
    def __init__(self, host_name: str, port: int, *_args: Any, **_kwargs: Any) -> None:
        super().__init__(port)
        self.host, self.port = host_name, port


class FileStore(Store):
    def __init__(self, file_name: str, world_size: int = -1) -> None:
        super().__init__(file_name)
        self.path = file_name


def _bytes(value: str | bytes) -> bytes:
    return value.encode() if isinstance(value, str) else bytes(value)
