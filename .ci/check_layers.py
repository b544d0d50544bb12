"""Check that the includes in src/ point one way, and that the simulator keeps to its seams."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

SOURCE = Path(__file__).parents[1] / "src"
# Each may include those before it.
LAYERS = tuple("base ptx program machine schedule search runtime isa analysis bindings".split())
# A pattern, the layers in which it must not occur, and why.
FORBIDDEN = (
    (r'#include "isa/', LAYERS[-2:], "instructions are reached through the decoder and its traits"),
    (r"\bstorage\(\)|\bdetail::Access", ("isa",), "an instruction uses Read, Write and Update"),
    (r"\bopcode(\.\w+\(| [=!]=)", LAYERS[3:], "after decoding, ask the instruction's traits"),
    (r"\bRandom\b", ("machine", "isa", "analysis"), "a choice goes through Machine::Choose"),
    (r"\bviews::", LAYERS, "Clang 14 cannot compile libstdc++'s views"),
)


def breaches(path: Path) -> Iterator[str]:
    layer = path.relative_to(SOURCE).parts[0]
    if layer not in LAYERS:
        yield f"{path}: {layer} is not one of the layers"
        return
    for number, line in enumerate(path.read_text().splitlines(), 1):
        included = re.match(r'#include "(\w+)', line)
        if included and included[1] not in LAYERS[: LAYERS.index(layer) + 1]:
            yield f"{path}:{number}: {layer} must not include {included[1]}"
        for pattern, layers, reason in FORBIDDEN:
            if layer in layers and re.search(pattern, line):
                yield f"{path}:{number}: {reason}"


if __name__ == "__main__":
    files = sorted([*SOURCE.rglob("*.h"), *SOURCE.rglob("*.cc")])
    sys.exit("\n".join(breach for path in files for breach in breaches(path)) or None)
