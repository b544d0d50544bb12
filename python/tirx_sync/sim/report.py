"""What a simulated run has to say."""

from __future__ import annotations

from dataclasses import dataclass, field

from ..diagnostics import Finding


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
    """

    findings: list[Finding] = field(default_factory=list)
    output: str = ""
    steps: int = 0

    def __str__(self) -> str:
        return "\n".join(map(str, self.findings)) or "no findings"
