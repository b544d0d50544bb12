"""Kernels that version 0.1.0 printed as TVMScript must open and compile in every later one.

`v1/` holds its output, and `instructions.json` the synchronizing opcodes (or, for descriptors, the
constants) in the PTX that it made of each. Never regenerate them: add `v2/` for a new format.
"""

import json
import re
from pathlib import Path

import pytest
import tvm

import tirx_sync

FOLDER = Path(__file__).with_name("v1")
INSTRUCTIONS = json.loads((FOLDER / "instructions.json").read_text())


def calls(script):
    return re.findall(r"T\.ptx\.(sync_\w+)\(", script)


def test_the_samples_have_every_op_of_that_version():
    scripts = {file.stem: file.read_text() for file in FOLDER.glob("*.txt")}
    assert scripts.keys() == INSTRUCTIONS.keys()
    assert len(set(calls("".join(scripts.values())))) == 53


@pytest.mark.parametrize("name", INSTRUCTIONS)
def test_a_sample_parses_whole_and_compiles_to_its_instructions(name):
    script = (FOLDER / f"{name}.txt").read_text()
    kernel = tvm.script.from_source(script)
    assert calls(kernel.script()) == calls(script)
    with tirx_sync.options(check="off"):  # Some samples are lists of calls, and not programs.
        code = tirx_sync.emit(kernel, "sm_100a")
    words = set(re.findall(r"[\w.:]+", code.ptx))
    assert [each for each in INSTRUCTIONS[name] if each not in words] == []
    assert code.cubin
