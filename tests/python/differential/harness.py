"""A case is a line or two of PTX. Many run as one kernel, each thread on its own operands."""

import itertools
import re
from dataclasses import dataclass

import numpy as np

from .operands import THREADS, operand, width

INPUTS, OUTPUTS = ("%a", "%b", "%c", "%f"), ("%d", "%e")
_BLOCK, _CASES_PER_KERNEL = 128, 64


@dataclass(frozen=True)
class Case:
    """``code`` reads ``INPUTS`` and writes ``OUTPUTS``, which start as zero.

    It may use ``%lane``, and its own 32 bytes at ``%global``, ``%shared`` and ``%local``.
    """

    code: str
    outputs: tuple[str, ...]
    inputs: tuple[str, ...]

    def operands(self):
        return [operand(kind, position) for position, kind in enumerate(self.inputs)]


def expand(pattern):
    """Every spelling of ``pattern``, in which ``<x|y>`` stands for x or y."""
    parts = re.split(r"<([^<>]*\|[^<>]*)>", pattern)
    choices = [part.split("|") if index % 2 else [part] for index, part in enumerate(parts)]
    return ["".join(choice) for choice in itertools.product(*choices)]


def forms(pattern, signature):
    """A case for each opcode of ``pattern``.

    ``signature`` gives the kinds, as ``outputs = inputs``. T is the opcode's last modifier, and S
    the one before it.
    """
    cases = []
    for opcode in expand(pattern):
        *_, before, last = opcode.split(".")
        outputs, inputs = _kinds(signature.replace("T", last).replace("S", before))
        operands = ["|".join(OUTPUTS[: len(outputs)]), *INPUTS[: len(inputs)]]
        cases.append(Case(f"{opcode} {', '.join(operands)};", outputs, inputs))
    return cases


def snippets(pattern, signature, types=""):
    """A case for each spelling of ``pattern``, with T standing for each of ``types``."""
    return [
        Case(re.sub(r"\bT\b", kind, code), *_kinds(signature.replace("T", kind)))
        for kind in types.split() or [""]
        for code in expand(pattern)
    ]


def _kinds(signature):
    return [tuple(side.split()) for side in signature.split("=")]


def kernel(cases, arch="sm_90"):
    body = "\n".join(_block(index, case) for index, case in enumerate(cases))
    return f""".version 8.8
.target {arch}
.address_size 64
.visible .entry cases(.param .u64 inputs, .param .u64 outputs, .param .u64 scratch) {{
.shared .align 32 .b8 tile[{32 * _BLOCK}];
.local .align 16 .b8 frame[32];
.reg .b64 %in, %out, %global, %local;
.reg .b32 %thread, %block, %lane, %shared;
ld.param.u64 %in, [inputs];
ld.param.u64 %out, [outputs];
ld.param.u64 %global, [scratch];
mov.u32 %lane, %laneid;
mov.u32 %thread, %tid.x;
mov.u32 %block, %ctaid.x;
mov.u32 %shared, tile;
mov.u64 %local, frame;
mad.lo.u32 %shared, %thread, 32, %shared;
mad.lo.u32 %thread, %block, {_BLOCK}, %thread;
mad.wide.u32 %in, %thread, 8, %in;
mad.wide.u32 %out, %thread, 8, %out;
mad.wide.u32 %global, %thread, 32, %global;
{body}
}}
"""


def _block(index, case):
    head, tail = ["{ .reg .b32 %bit;"], []
    for position, (name, kind) in enumerate(zip(INPUTS, case.inputs, strict=False)):
        at = f"[%in+{8 * THREADS * (index * len(INPUTS) + position)}]"
        if kind == "pred":
            head.append(
                f".reg .pred {name}; ld.global.b32 %bit, {at}; setp.ne.b32 {name}, %bit, 0;"
            )
        else:
            head.append(f".reg .b{width(kind)} {name}; ld.global.b{width(kind)} {name}, {at};")
    for position, (name, kind) in enumerate(zip(OUTPUTS, case.outputs, strict=False)):
        at = f"[%out+{8 * THREADS * (index * len(OUTPUTS) + position)}]"
        if kind == "pred":
            head.append(f".reg .pred {name}; mov.pred {name}, 0;")
            tail.append(f"selp.b32 %bit, 1, 0, {name}; st.global.b32 {at}, %bit;")
        else:
            head.append(f".reg .b{width(kind)} {name}; ld.global.b{width(kind)} {name}, {at};")
            tail.append(f"st.global.b{width(kind)} {at}, {name};")
    return " ".join([*head, case.code, *tail, "}"])


def run(run_ptx, cases, arch="sm_90"):
    """The results of ``cases``, indexed by case, output and thread."""
    results = np.zeros((len(cases), len(OUTPUTS), THREADS), np.uint64)
    for first in range(0, len(cases), _CASES_PER_KERNEL):
        batch = cases[first : first + _CASES_PER_KERNEL]
        inputs = np.zeros((len(batch), len(INPUTS), THREADS), np.uint64)
        for rows, case in zip(inputs, batch, strict=True):
            for row, values in zip(rows, case.operands(), strict=False):
                row[:] = values
        arrays = inputs, results[first : first + len(batch)], np.zeros((THREADS, 32), np.uint8)
        run_ptx(kernel(batch, arch), *arrays, grid=THREADS // _BLOCK, block=_BLOCK)
    return results
