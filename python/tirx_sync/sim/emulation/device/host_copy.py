"""Copies to and from pinned memory, which are under way until the host has waited for them."""

from __future__ import annotations

from dataclasses import dataclass

from .... import rules
from ....diagnostics import Finding
from .memory import Access, Origin


@dataclass(eq=False)
class HostCopy:
    """The host's side of an asynchronous copy: the bytes from ``start`` to ``end`` of a buffer."""

    origin: Origin
    start: int
    end: int
    write: bool
    awaited: bool = False

    def race_with(self, origin: Origin, access: Access) -> Finding | None:
        """The race, if any, with an access that the CPU now makes to the same buffer."""
        if self.awaited or not (self.write or access.write):
            return None
        if not any(at < self.end and self.start < at + size for at, size in access.ranges(0)):
            return None
        message = (
            f"{origin.name} {'writes' if access.write else 'reads'} pinned memory on the CPU while "
            f"the non_blocking copy at {self.origin.location} may still be "
            f"{'writing' if self.write else 'reading'} it"
        )
        fix = "Synchronize the copy's stream, or an event recorded after the copy, first."
        return rules.finding("data-race", message, origin.location, fix=fix)
