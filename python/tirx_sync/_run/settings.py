"""What a checked run is asked to do, and how its processes inherit that."""

from __future__ import annotations

import dataclasses
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

_VARIABLE = "TIRX_SYNC_RUN"
_SITE = os.path.join(os.path.dirname(__file__), "site")


@dataclass(frozen=True)
class Settings:
    """The options of a run.

    Attributes
    ----------
    journal
        The path of the run's :class:`~tirx_sync.sink.Journal`.
    leader
        The id of the process that reads the journal and sets the exit status.
    tester
        The id of the nearest pytest process among this one and its ancestors, or 0.
    limits
        ``max_steps`` and ``max_memory``, as for :class:`~tirx_sync.sim.Machine`.
    max_configs
        How many configurations Triton's autotuner tries, if not all.
    tvm_only
        Whether only ``tvm.cuda(0)`` is simulated, and each launch runs at once.
    """

    arch: str
    journal: str
    leader: int
    tester: int = 0
    seed: int = 0
    gpus: int = 1
    multicast: bool = True
    limits: Mapping[str, Any] = field(default_factory=dict)
    max_configs: int | None = None
    ignore: Sequence[str] = ()
    tolerate: Sequence[str] = ()
    tvm_only: bool = False

    @staticmethod
    def inherited(environment: Mapping[str, str] = os.environ) -> Settings | None:
        text = environment.get(_VARIABLE)
        return Settings(**json.loads(text)) if text else None

    def variables(self, environment: Mapping[str, str]) -> dict[str, str]:
        """What to change in ``environment`` so that a Python process started in it joins."""
        others = [path for path in environment.get("PYTHONPATH", "").split(os.pathsep) if path]
        changes = {
            _VARIABLE: json.dumps(dataclasses.asdict(self)),
            "PYTHONPATH": os.pathsep.join(dict.fromkeys([_SITE, *others])),
        }
        if not self.tvm_only:
            changes["CUDA_VISIBLE_DEVICES"] = ""  # What is not emulated must not reach a real GPU.
        return changes
