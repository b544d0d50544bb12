"""The comment ``# tirx-sync: ignore[RULE, ...]``, which silences rules on its statement."""

from __future__ import annotations

import contextlib
import functools
import linecache
import re
import tokenize

from ..diagnostics import Finding

_COMMENT = re.compile(r"#\s*tirx-sync:\s*ignore\[([^\]]*)\]")


def is_silenced(finding: Finding) -> bool:
    if (where := finding.location) is None:
        return False
    lines = linecache.getlines(where.file)
    if not any(map(_COMMENT.search, lines)):
        return False
    return finding.rule in _silenced_by_line(tuple(lines)).get(where.line, ())


@functools.lru_cache(maxsize=8)
def _silenced_by_line(lines: tuple[str, ...]) -> dict[int, set[str]]:
    """A comment on any line of a statement that has several covers them all."""
    silenced: dict[int, set[str]] = {}
    first, names = 0, set[str]()
    with contextlib.suppress(tokenize.TokenError, SyntaxError):  # The file has since been edited.
        for token in tokenize.generate_tokens(iter(lines).__next__):
            if token.type == tokenize.COMMENT:
                if first and (match := _COMMENT.search(token.string)):
                    names.update(name.strip() for name in match[1].split(","))
            elif token.type == tokenize.NEWLINE:
                silenced.update(dict.fromkeys(range(first, token.start[0] + 1), names))
                first, names = 0, set()
            elif token.string.strip():
                first = first or token.start[0]
    return silenced
