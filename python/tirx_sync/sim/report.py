"""What a simulated run has to say."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from typing import Literal

from ..diagnostics import Finding
from .trace import Timeline


@dataclass
class Report:
    """The outcome of a simulated run.

    Attributes
    ----------
    findings
        Every hazard that was seen, each with the seed that replays it.
    output
        What the kernels printed.
    steps
        How many instructions ran, counting each once per warp.
    notes
        What the verdict assumes, or could not see. They print with the findings.
    verdict
        From :func:`verify`: ``"proved"``, ``"faulty"`` or ``"inconclusive"``. Otherwise ``None``.
    executions
        How many :func:`verify` has searched.
    """

    findings: list[Finding] = field(default_factory=list)
    output: str = ""
    steps: int = 0
    _timeline: Timeline | None = field(default=None, repr=False, compare=False)
    notes: list[str] = field(default_factory=list)
    verdict: Literal["proved", "faulty", "inconclusive"] | None = None
    executions: int = 0

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Write the run's waits, arrivals and asynchronous work as JSON that Perfetto opens.

        Time counts warp instructions. A long run keeps its last 65,536 events. A run that raises,
        such as a deadlock, has its report in ``error.report``. The trace holds one schedule, and
        only that schedule's findings.

        Examples
        --------
        >>> tirx_sync.sim.run(pipeline_kernel, a, b).save_trace("pipeline.json")
        """
        if self._timeline is None:
            raise ValueError("this report has no timeline: nothing ran, or detect was False")
        self._timeline.save(path)

    def __str__(self) -> str:
        findings = "\n".join(map(str, self.findings)) or "no findings"
        if self.verdict:
            searched = f"{self.executions} execution{'s' * (self.executions != 1)}"
            findings = f"{self.verdict}, after a search of {searched}\n{findings}"
        return "\n".join([findings, *(f"note: {note}" for note in self.notes)])
