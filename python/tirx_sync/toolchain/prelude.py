"""What stands before TVM's CUDA when NVRTC compiles it. The source keeps its line numbers."""

from __future__ import annotations

import os
import re

_BASIC_INCLUDE = "#include <cuda/std/cstdint>"

# These do not depend on what precedes them, so they can move to the top of the source, where
# NVRTC precompiles them.
_HEAVY_INCLUDE = re.compile(
    r"^ *(#include <(?:cuda/barrier|cuda/std/type_traits"
    r"|cooperative_groups\.h|cuda_fp\d+\.h|cuda_bf16\.h)>)",
    re.MULTILINE,
)

# TVM writes this into every module.
_TYPE_TRAITS = re.compile(
    r"#include <cuda/std/type_traits>\s+namespace std \{(?:\s+using cuda::std::\w+;)+\s+\}"
)
_LIBRARY_INCLUDE = re.compile(r"#include <(?:cuda/(?!std/cstdint>)|cooperative_groups)")

# What TVM's CUDA expects from the host headers that NVRTC lacks.
_HOST_DEFINITIONS = (
    "".join(f"using cuda::std::{u}int{bits}_t;" for u in ("", "u") for bits in (8, 16, 32, 64)),
    "typedef struct alignas(64) CUtensorMap_st { unsigned long long opaque[16]; } CUtensorMap;",
    "#define __asm__ asm",
    "#define __volatile__ volatile",
    "#ifndef INFINITY",
    "#define INFINITY cuda::std::numeric_limits<float>::infinity()",
    "#endif",
)

_INCLUDED = re.compile(r"(?:#\s*include|__has_include)\w*[\s(]*(?:([<\"])(.*?)[>\"])?")


def includes(cuda: str) -> list[str]:
    """The ``#include`` lines with which :func:`full` starts."""
    heavy = dict.fromkeys(_HEAVY_INCLUDE.findall(cuda))
    return [_BASIC_INCLUDE, "#include <cuda/std/limits>", *heavy]


def full(cuda: str) -> str:
    """The source with every header that TVM would give it."""
    return _join(includes(cuda), cuda)


def lean(cuda: str) -> str | None:
    """The source without the C++ library, unless it asks for that. It may not compile.

    Few kernels use the library, and parsing it takes twenty times as long as a small kernel.
    """
    body = _TYPE_TRAITS.sub(lambda match: "\n" * match[0].count("\n"), cuda, count=1)
    return None if _LIBRARY_INCLUDE.search(body) else _join([_BASIC_INCLUDE], body)


def _join(first_lines: list[str], cuda: str) -> str:
    body = re.sub(r"(?m)^ *#include <cuda\.h> *$", "", cuda)
    return "\n".join([*first_lines, *_HOST_DEFINITIONS, "#line 1", body])


def is_self_contained(cuda: str) -> bool:
    """Whether the source reads nothing but the include folders: no other file, and no clock."""
    for quote, name in _INCLUDED.findall(cuda):
        outside = os.path.isabs(name) or ".." in name or (quote == '"' and os.path.exists(name))
        if outside or not quote:  # A macro may name any file.
            return False
    return not re.search(r"__(DATE|TIME|TIMESTAMP)__", cuda)
