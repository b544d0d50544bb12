"""Whatever is done to valid PTX, the simulator refuses it or runs it, and never crashes.

Set TIRX_SYNC_MUTANTS to try more mutants of each program. After a crash, the one at fault is left
in pytest's temporary folder as mutant.ptx.
"""

import collections
import os
import random
import re
from pathlib import Path

import numpy as np
import pytest

from differential import harness, mma_cases, wgmma_cases, wmma_cases
from differential.cases import FAMILIES
from tirx_sync import SyncError, sim
from tirx_sync.toolchain import nvidia

MUTANTS = int(os.environ.get("TIRX_SYNC_MUTANTS", "1000"))
SOURCES = Path(__file__).parents[1] / "mutation"

TOKEN = re.compile(r'"[^"\n]*"|0[fdx]\w+|\.?[\w$%]+(?:::\w+)*|\S|\n')
NUMBERS = "0 1 -1 2 3 7 16 31 32 33 64 128 255 256 1024 65536 0x1000000 0x7fffffff".split()
NUMBERS += "0xffffffff 0x100000000 0x7fffffffffffffff 0x8000000000000000 0f7FC00000 1e999".split()
JUNK = [*'{}[]()<>,;:|!@+-*/=._"\\\0\xff', "/*", "//", "{" * 300, "(" * 300, "-" * 300, "9" * 40]


def category(token):
    return token[0] if token[0] in "%." else "0" if token[0].isdigit() else token[0].isalpha()


def mutate(ptx, rng):
    """One to three edits. Most swap like for like, so that many mutants get past the parser."""
    lines = [re.findall(rf"\s*(?:{TOKEN.pattern})", line) for line in re.split("(?<=;)", ptx)]
    everything = [token.strip() or token for line in lines for token in line]
    lines = [line for line in lines if line]
    for _ in range(rng.randint(1, 3)):
        row, edit = rng.randrange(len(lines)), rng.random()
        line = lines[row] = list(lines[row])
        at = rng.randrange(len(line))
        token = line[at].strip() or "\n"
        if edit < 0.1:
            del lines[row]
        elif edit < 0.2:
            lines.insert(rng.randrange(len(lines)), line)
        elif edit < 0.25:
            line[at] = ""
        elif edit < 0.3:
            line.insert(at, rng.choice(JUNK))
        elif edit < 0.32:
            lines[row:] = [line[: at + 1]]
        elif edit < 0.6 and (numbers := [i for i, t in enumerate(line) if t.strip()[:1].isdigit()]):
            at = rng.choice(numbers)
            flipped = line[at].strip().isdigit() and int(line[at]) ^ 1 << rng.randrange(48)
            line[at] = f" {rng.choice([flipped or 0, rng.choice(NUMBERS)])}"
        else:
            alike = [other for other in everything if category(other) == category(token)]
            line[at] = line[at].replace(token, rng.choice(alike))
        lines = lines or [[" "]]
    return "".join(token for line in lines for token in line)


def outcome(ptx, args, block, seed, smem=0):
    try:
        options = {"seed": seed, "max_steps": 20_000, "max_memory": 64 << 20}
        sim.run_ptx(ptx, *args, grid=2, block=block, smem=smem, **options)
    except SyncError as error:
        assert all(finding.message for finding in error.findings)
        return error.findings[-1].rule
    except (TypeError, ValueError) as error:
        assert re.search("argument|kernel", str(error))  # The signature no longer fits the call.
        return "signature"
    return "ran"


def try_mutants(program, tmp_path, smem=0):
    """``program(rng)`` gives valid PTX, its arguments and its block size."""
    outcomes = collections.Counter()
    for seed in range(MUTANTS):
        rng = random.Random(seed)
        ptx, args, block = program(rng)
        if seed == 0:
            assert outcome(ptx, args, block, seed, smem) == "ran"
        mutant = mutate(ptx, rng)
        (tmp_path / "mutant.ptx").write_text(mutant, encoding="utf-8")
        outcomes[outcome(mutant, args, block, seed, smem)] += 1
    assert outcomes["ran"] > MUTANTS / 20 and outcomes["out-of-bounds"], outcomes
    print(outcomes)


@pytest.mark.filterwarnings("ignore::tirx_sync.SyncWarning")
@pytest.mark.parametrize("name", ["control", "copies", "tensor"])
def test_a_mutant_of_a_kernel_is_refused_or_runs(name, tmp_path):
    ptx = nvidia.compile_ptx((SOURCES / f"{name}.cu").read_text(), "sm_100a", line_info=True)
    ptx = re.sub("//.*", "", ptx)

    def program(_rng):
        args = [np.arange(2048, dtype=np.int32)]
        if name == "copies":
            args.append(sim.TensorMap(np.zeros((16, 32), np.int32), (8, 32)))
        return ptx, args, 32 if name == "copies" else 128

    try_mutants(program, tmp_path)


@pytest.mark.filterwarnings("ignore::tirx_sync.SyncWarning")
def test_a_mutant_of_ordinary_instructions_is_refused_or_runs(tmp_path):
    size = 4 * len(harness.INPUTS) * harness.THREADS
    args = [np.random.default_rng(0).integers(2**64, size=size, dtype=np.uint64) for _ in range(3)]

    def program(rng):
        cases = [rng.choice(rng.choice(list(FAMILIES.values()))) for _ in range(4)]
        return harness.kernel(cases, "sm_100a"), args, 32

    try_mutants(program, tmp_path)


@pytest.mark.filterwarnings("ignore::tirx_sync.SyncWarning")
def test_a_mutant_of_a_matrix_multiply_is_refused_or_runs(tmp_path):
    programs = []

    def keep(ptx, *args, grid, block, smem=0):
        if grid > 1:
            programs.append((ptx, args, block))

    for case in list((mma_cases.CASES | wgmma_cases.CASES | wmma_cases.CASES).values())[::5]:
        case(keep, None)
    try_mutants(lambda rng: rng.choice(programs), tmp_path, smem=16384)
