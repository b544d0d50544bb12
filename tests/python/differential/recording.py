"""Record what a GPU computes, for machines that have none. With tests/python on the path::

    python -m differential.recording

A case that must be bit-exact is kept as a digest of all its results. Of an approximate case, every
eighth result is kept.
"""

import hashlib
from pathlib import Path

import numpy as np

from . import harness
from .cases import FAMILIES

PATH = Path(__file__).with_name("h100.npz")
SAMPLED = slice(None, None, 8)


def settled(case, results):
    """``results`` without the one thing that PTX leaves to the assembler.

    An f64 operation on several NaNs returns one of them, and ptxas may swap the operands.
    """
    if case.outputs[0] != "f64":
        return results
    doubles = [row for row, kind in zip(case.operands(), case.inputs, strict=True) if kind == "f64"]
    several = sum(np.isnan(row.view(np.float64)) for row in doubles) > 1
    return np.where(several & np.isnan(results.view(np.float64)), ~np.uint64(0), results)


def digest(case, results):
    """64 bits that stand for a case, its operands and its results."""
    rows = np.concatenate([*case.operands(), *settled(case, results)])
    return int.from_bytes(
        hashlib.sha256(case.code.encode() + rows.tobytes()).digest()[:8], "little"
    )


def summary(family, results):
    if family == "approximate":
        return results[:, 0, SAMPLED]
    return np.array(list(map(digest, FAMILIES[family], results)), np.uint64)


def main():
    from support import cuda_driver

    recorded = {
        family: summary(family, harness.run(cuda_driver.run_ptx, cases))
        for family, cases in FAMILIES.items()
    }
    np.savez_compressed(PATH, device=cuda_driver.device_name(), **recorded)


if __name__ == "__main__":
    main()
