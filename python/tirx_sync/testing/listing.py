"""Generated code as a list of instructions, with comments and declarations left out."""

from __future__ import annotations

import re
from collections import ChainMap
from collections.abc import Iterator

_STRING = r'"(?:\\.|[^"\\\n])*"'
_COMMENT = r"//[^\n]*|/\*[\s\S]*?\*/"

_PTX_DIRECTIVE = re.compile(r"^\s*\.(?:loc|file)\b.*$", re.MULTILINE)
_PTX_BODY = re.compile(r"\.(?:entry|func)\b\s*(?:\([^)]*\)\s*)?([\w$]+)[^{;]*\{")
_PTX_TOKEN = re.compile(r"(?P<brace>[{}])|(?P<label>[\w$]+)\s*:(?!:)|(?P<statement>[^\s{};][^;]*);")
_PTX_JUMP = re.compile(r"(@\S+ )?(?:(bra|brx)\S* (?:\S+, )?(\S+)$|(?:ret|exit|trap)\b)")

_SASS_LINE = re.compile(r"^\s*/\*[0-9a-f]+\*/([^;]*);|^(\S+):$", re.MULTILINE)
_SASS_JUMP = re.compile(r"(@\S+ )?(BRA|BRX|JMP|CALL|EXIT|RET|BPT\.TRAP)\S*(.*)")

_CUDA_LOOP = re.compile(r"(?:for|while|do)\b")
_CUDA_FUNCTION = re.compile(r"__(?:device|global)__[^;{}#]*?(\w+)\s*\([^;{}()]*\)\s*\{")
_CUDA_MACRO = re.compile(r"^#define (tvm_builtin_\w+|tirx_sync_\w+)\([^)]*\)(.*)$", re.MULTILINE)
_ASM_COMMENT = re.compile(r'//(?:[^"\\]|\\[^n])*|/\*.*?\*/')


class Listing(list[str]):
    """Instructions, and the flow of control between them.

    Attributes
    ----------
    successors
        For each instruction, the indices of those that can run next.
    functions
        The indices of each function's instructions, by its name. Only PTX has this.
    """

    def __init__(self) -> None:
        super().__init__()
        self.successors: list[list[int]] = []
        self.functions: dict[str, range] = {}

    def add(self, instruction: str, *, falls_through: bool = True) -> list[int]:
        """Append an instruction, and return its successors for the caller to extend."""
        self.append(instruction)
        self.successors.append([len(self)] if falls_through else [])
        return self.successors[-1]


def ptx(code: str) -> Listing:
    code = _PTX_DIRECTIVE.sub("", re.sub(f"{_STRING}|{_COMMENT}", "", code))
    code = re.sub(r"\w+_(param_\d+)", r"\1", code)  # A kernel's name is not an instruction.
    listing = Listing()
    for match in _PTX_BODY.finditer(code):
        first = len(listing)
        _add_ptx_function(listing, _block(code, match.end()))
        listing.functions[match[1]] = range(first, len(listing))
    return listing


def _add_ptx_function(listing: Listing, body: str) -> None:
    labels: ChainMap[str, int] = ChainMap()  # Inline PTX reuses a label in each of its blocks.
    tables: dict[str, list[str]] = {}
    jumps, label = [], ""
    for token in _PTX_TOKEN.finditer(body):
        if token["brace"]:
            labels = labels.new_child() if token["brace"] == "{" else labels.parents
        elif token["label"]:
            labels[label := token["label"]] = len(listing)
        elif (text := _tidy(token["statement"])).startswith(".branchtargets"):
            tables[label] = re.findall(r"[\w$]+", text)[1:]
        elif not text.startswith("."):
            jump = _PTX_JUMP.match(text)
            successors = listing.add(text, falls_through=not jump or bool(jump[1]))
            if jump and jump[2]:
                jumps.append((successors, jump[3], labels))
    for successors, name, visible in jumps:
        successors += [visible[each] for each in tables.get(name, [name]) if each in visible]


def sass(code: str) -> Listing:
    listing, labels, jumps = Listing(), {}, []
    for text, label in _SASS_LINE.findall(code):
        if label:
            labels[label] = len(listing)
            continue
        instruction = _tidy(re.sub(r"`\(.*?\)", "", text))
        if not (jump := _SASS_JUMP.match(instruction)):
            listing.add(instruction)
            continue
        predicate, opcode, operands = jump.groups()
        may_pass = bool(predicate) or opcode == "CALL" or (opcode == "BRA" and bool(operands))
        successors = listing.add(instruction, falls_through=may_pass)
        targets = re.findall(r"\.L_x_\d+", text) if opcode != "RET" else []
        jumps.append((len(listing) - 1, successors, targets))
    for index, successors, targets in jumps:
        # Each kernel ends in a branch to itself, which nothing reaches.
        successors += [labels[name] for name in targets if labels.get(name, index) != index]
    return listing


def cuda(code: str) -> Listing:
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

    listing = Listing()
    blocks: list[int | None] = []  # For each open brace, the first line of its loop.
    for line in (line for kernel in kernels for line in expand(kernel, frozenset())):
        successors = listing.add(line)
        for brace in re.findall(f"{_STRING}|([{{}}])", line):
            if brace == "{":
                blocks.append(len(listing) - 1 if _CUDA_LOOP.match(line) else None)
            elif brace and blocks and (first := blocks.pop()) is not None:
                successors.append(first)
    return listing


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
