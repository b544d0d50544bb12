"""TVM 0.26's spelling of swizzled layouts, which kernels written for its intrinsics also use."""

from __future__ import annotations

import functools
from typing import Any

from tvm.tirx.layout import ComposeLayout, S, TileLayout
from tvm.tirx.script.builder.ir import register_script_namespace


def swizzle_layout(
    per_element: int, swizzle_len: int, atom_len: int, swizzle_inner: bool = True
) -> ComposeLayout:
    """A swizzle alone. Lay it over a tile with ``T.ComposeLayout(swizzle, tile)``."""
    period = 1 << (per_element + swizzle_len + atom_len)
    return ComposeLayout(per_element, swizzle_len, atom_len, TileLayout(S[period]), swizzle_inner)


def install() -> None:
    stock_init = ComposeLayout.__init__

    # The class itself learns the second form, so that `isinstance` keeps working.
    @functools.wraps(stock_init)
    def init(self: ComposeLayout, *args: Any, **kwargs: Any) -> None:
        if len(args) == 2 and not kwargs and isinstance(args[0], ComposeLayout):
            swizzle, tile = args
            if not swizzle.tile_layout.is_trivial():
                raise ValueError(f"ComposeLayout takes a SwizzleLayout first, got {swizzle}")
            fields = swizzle.per_element, swizzle.swizzle_len, swizzle.atom_len
            args = (*fields, tile, swizzle.swizzle_inner)
        stock_init(self, *args, **kwargs)

    ComposeLayout.__init__ = init
    register_script_namespace("SwizzleLayout", swizzle_layout)
