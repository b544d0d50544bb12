"""Generated code as a list of instructions, with comments and declarations left out."""

from __future__ import annotations

import re
from collections.abc import Iterator

_STRING = r'"(?:\\.|[^"\\\n])*"'
_COMMENT = r"//[^\n]*|/\*[\s\S]*?\*/"

_PTX_DIRECTIVE = re.compile(r"^\s*\.(?:loc|file)\b.*$", re.MULTILINE)
_PTX_INSTRUCTION = re.compile(r"(?:\A|(?<=;))(?:[\s{}]|[\w$]+\s*:(?!:))*([@a-z][^;]*)(?=;)")
_PTX_BODY = re.compile(r"\.(?:entry|func)\b[^{;]*\{")
_SASS_INSTRUCTION = re.compile(r"^\s*/\*[0-9a-f]+\*/([^;]*);", re.MULTILINE)

_CUDA_FUNCTION = re.compile(r"__(?:device|global)__[^;{}#]*?(\w+)\s*\([^;{}()]*\)\s*\{")
_CUDA_MACRO = re.compile(r"^#define (tvm_builtin_\w+|tirx_sync_\w+)\([^)]*\)(.*)$", re.MULTILINE)
_ASM_COMMENT = re.compile(r'//(?:[^"\\]|\\[^n])*|/\*.*?\*/')


def ptx(code: str) -> list[str]:
    code = _PTX_DIRECTIVE.sub("", re.sub(f"{_STRING}|{_COMMENT}", "", code))
    code = re.sub(r"\w+_(param_\d+)", r"\1", code)  # A kernel's name is not an instruction.
    bodies = (_block(code, match.end()) for match in _PTX_BODY.finditer(code))
    return [_tidy(text) for body in bodies for text in _PTX_INSTRUCTION.findall(body)]


def sass(code: str) -> list[str]:
    return [_tidy(re.sub(r"`\(.*?\)", "", text)) for text in _SASS_INSTRUCTION.findall(code)]


def cuda(code: str) -> list[str]:
    """The lines of each kernel, with a helper's lines after each call of it.

    TVM defines each helper once and in no useful order, so the text itself has neither the order
    nor the count of the instructions.
    """
    code = re.sub(f"({_STRING})|{_COMMENT}", lambda m: _ASM_COMMENT.sub("", m[1] or ""), code)
    helpers = dict(_CUDA_MACRO.findall(code))
    kernels = []
    for match in _CUDA_FUNCTION.finditer(code):
        body = _block(code, match.end())
        if match[0].startswith("__global__"):
            kernels.append(f"{match[0]}\n{body}")
        else:
            helpers[match[1]] = body

    def expand(body: str, callers: frozenset[str]) -> Iterator[str]:
        for line in filter(None, map(_tidy, body.split("\n"))):
            yield line
            for name in re.findall(r"(\w+)(?:<[^()]*>)?\(", line):
                if name in helpers and name not in callers:
                    yield from expand(helpers[name], callers | {name})

    return [line for kernel in kernels for line in expand(kernel, frozenset())]


def _block(code: str, start: int) -> str:
    """The text from ``start``, just after an opening brace, to the brace that closes it."""
    depth = 1
    for match in re.compile(f"{_STRING}|[{{}}]").finditer(code, start):
        depth += {"{": 1, "}": -1}.get(match[0], 0)
        if depth == 0:
            return code[start : match.start()]
    return code[start:]


def _tidy(text: str) -> str:
    return " ".join(text.split())
