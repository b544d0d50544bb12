"""Make a :class:`Finding` or a :class:`Note` of what the core reports."""

from __future__ import annotations

import dataclasses
import enum
import os
import re
import string
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ... import rules
from ...diagnostics import Finding, Location
from ..report import Note
from . import catalogue
from .languages import SPELLINGS, Language

_OPTIONAL = re.compile(r"\[(.*?)\]")
_TENSOR_RULES = ("tcgen05-fence", "tcgen05-wait", "tmem-address-race")
_PROLOGUE = ("proxy-fence/after-setup", "proxy-fence/after-address")


class _Proof(enum.IntEnum):
    """``Idiom::Proof`` in src/base/policy.h."""

    STANDS = 0
    UNSEARCHED = 1
    FAILED_ON_HARDWARE = 2


class _Idiom(NamedTuple):
    is_note: bool
    proof: int
    shipped_by: str

    def __str__(self) -> str:
        failed = self.proof == _Proof.FAILED_ON_HARDWARE
        warning = "; it has given wrong results on a GPU" if failed else ""
        return f" (outside the ISA, but in use: {self.shipped_by}{warning})"


@dataclass(frozen=True)
class Fact:
    """``Finding`` of src/base/finding.h, with the language of its kernel."""

    kind: str
    fields: dict[str, int | str]
    location: Location | None
    idiom: _Idiom | None
    language: Language
    kernel: str = ""

    @classmethod
    def unpack(cls, packed: Sequence[Any], languages: Mapping[str, Language]) -> Fact:
        """``languages`` is by the name of a kernel."""
        kind, flat, file, line, kernel, idiom = list(packed)[:6]
        values = [value if isinstance(value, int | str) else _decode(value) for value in flat]
        language = languages.get(str(kernel), "ptx")
        fields = dict(zip(map(str, values[::2]), values[1::2], strict=True))
        earlier = str(fields.get("other_opcode")).partition(".")[0]
        lowering = str(fields.get("pattern", kind)), earlier
        if not idiom and language in ("triton", "gluon") and lowering in catalogue.LOWERINGS:
            idiom = True, _Proof.UNSEARCHED, catalogue.LOWERINGS[lowering]
        return cls(
            str(kind),
            fields,
            Location(os.fsdecode(bytes(file)), line) if file else None,
            _Idiom(bool(idiom[0]), idiom[1], str(idiom[2])) if idiom else None,
            language,
            str(kernel),
        )

    @property
    def rule(self) -> str:
        return self.kind.partition("/")[0]

    @property
    def is_note(self) -> bool:
        return self.idiom.is_note if self.idiom else self.rule == "note"

    @property
    def survives_proof(self) -> bool:
        return self.idiom.proof == _Proof.STANDS if self.idiom else self.rule in catalogue.SEARCHED

    @property
    def is_generated(self) -> bool:
        """Whether it is an idiom of Triton's lowering, which the kernel's author cannot change."""
        if self.idiom is None or self.language not in ("triton", "gluon"):
            return False
        if self.rule == "wgmma-wait":  # The author chooses max_num_imprecise_acc.
            return False
        if self.rule in _TENSOR_RULES or self.kind in _PROLOGUE:
            return True
        # Triton assigns elements to threads. Unlike Gluon, it also manages shared memory.
        if self.idiom.is_note and (self.fields.get("one_cta") or self._in("shared")):
            return True
        return self.language == "triton" and not self._in("global")

    def finding(self, seed: int | None = None) -> Finding:
        if self.kind in catalogue.CONFLICTS:
            reason, fix = catalogue.CONFLICTS[self.kind]
            message = catalogue.CONFLICT + reason
        else:
            message, fix = catalogue.FINDINGS.get(self.kind, (catalogue.USUAL, ""))
        found = rules.finding(
            self.rule,
            self._fill("[PTX line {ptx_line}: ]" + message) + str(self.idiom or ""),
            self.location,
            fix=self._fill(fix),
            downgraded=self.idiom is not None,
            seed=seed,
        )
        return dataclasses.replace(
            found, kind=self.kind, fields=self.fields, survives_proof=self.survives_proof
        )

    def note(self) -> Note:
        if self.idiom:
            conflict = catalogue.CONFLICTS.get(self.kind)
            message = catalogue.CONFLICT_NOTE + conflict.message if conflict else catalogue.USUAL
            text = f"{self._fill(message)}{self.idiom} [{self.rule}]"
        else:
            text = self._fill(catalogue.NOTES[self.kind])
        return Note(text, self.kind, self.fields, self.survives_proof)

    def cause(self) -> tuple[str, str]:
        """For a kind ``cause/...``: what is wrong, and the fix."""
        _, message, fix = catalogue.CAUSES[self.kind]
        return self._fill(message), self._fill(fix)

    def stale_read(self) -> tuple[str, str]:
        """For a load that missed a write or a store that came late: why, and what forbids it."""
        lead = catalogue.LATE_STORE if self.fields["writes"] else catalogue.STALE_READ
        reason, fix = catalogue.CONFLICTS[self.kind]
        return self._fill(f"{lead}{reason}. {fix}".removesuffix(".")), self._fill(fix)

    def _in(self, space: str) -> bool:
        return self.fields.get("space") == space

    def _fill(self, text: str) -> str:
        words: dict[str, object] = {**SPELLINGS[self.language], **self.fields}
        issued = self.fields.get("asynchronous")
        words["this_thread"] = "the thread that issued this one" if issued else "this thread"
        if self.language not in ("triton", "gluon"):
            words["between_roles"] = catalogue.BETWEEN_ROLES
        if self.fields.get("needed") == ".sys":
            words["fence"] = words["system_fence"]
        if self._in("global"):
            words["proxy_fence"] = words.get("global_proxy_fence", words["proxy_fence"])
        if span := self.fields.get("span") or self.fields.get("gap"):
            words["order"] = _format(catalogue.ORDER[str(span)], words)
        return _format(text, words)


def _format(text: str, words: Mapping[str, object]) -> str:
    def if_complete(part: re.Match[str]) -> str:
        names = (name for _, name, _, _ in string.Formatter().parse(part[1]) if name)
        return part[1] if all(name in words for name in names) else ""

    return _OPTIONAL.sub(if_complete, text).format_map(words)


def _decode(text: Any) -> str:
    return bytes(text).decode(errors="backslashreplace")
