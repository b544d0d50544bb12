"""What a simulated run has to say."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from ..diagnostics import Finding, count_generated
from .trace import Timeline


class Note(str):
    """A line of ``Report.notes``, with ``kind``, ``fields`` and ``survives_proof`` as a finding."""

    kind: str
    fields: Mapping[str, int | str]
    survives_proof: bool

    def __new__(
        cls,
        text: str,
        kind: str = "note",
        fields: Mapping[str, int | str] | None = None,
        survives_proof: bool = False,
    ) -> Note:
        note = super().__new__(cls, text)
        note.kind, note.fields, note.survives_proof = kind, fields or {}, survives_proof
        return note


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
    generated
        The idioms in code that Triton's compiler generates, as warnings. They print as one line.
    """

    findings: list[Finding] = field(default_factory=list)
    output: str = ""
    steps: int = 0
    _timeline: Timeline | None = field(default=None, repr=False, compare=False)
    notes: list[str] = field(default_factory=list)
    verdict: Literal["proved", "faulty", "inconclusive"] | None = None
    executions: int = 0
    generated: list[Finding] = field(default_factory=list)
    _ignored: list[Finding] = field(default_factory=list, repr=False, compare=False)

    def obstacles(self) -> list[str]:
        """Why no proof can rest on this run. A note that is a plain string counts as one."""
        found = [f for finding in self.findings for f in (finding, *finding.effects)]
        found += [*self.generated, *self._ignored]
        rules = sorted({finding.rule for finding in found if not finding.survives_proof})
        return [
            *(f"there is a finding of {rule}, whose outcomes are not searched" for rule in rules),
            *(note for note in self.notes if not getattr(note, "survives_proof", False)),
        ]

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
        notes = (
            [*self.notes, count_generated(finding.rule for finding in self.generated)]
            if self.generated
            else self.notes
        )
        return "\n".join([findings, *(f"note: {note}" for note in notes)])
