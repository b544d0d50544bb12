"""One tcgen05.mma on the rig: random operands in their layouts, and NumPy's answer."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np

from support.tmem_rig import Rig, layout

# The NumPy type, the bits and the code in the instruction descriptor.
TYPES = {
    "f16": (np.float16, 16, 0),
    "bf16": (ml_dtypes.bfloat16, 16, 1),
    "tf32": (np.float32, 32, 2),
    "e4m3": (ml_dtypes.float8_e4m3fn, 8, 0),
    "e5m2": (ml_dtypes.float8_e5m2, 8, 1),
    "e2m3": (ml_dtypes.float6_e2m3fn, 6, 3),
    "e3m2": (ml_dtypes.float6_e3m2fn, 6, 4),
    "e2m1": (ml_dtypes.float4_e2m1fn, 4, 5),
    "u8": (np.uint8, 8, 0),
    "s8": (np.int8, 8, 1),
}
OUTPUTS = {"f16": np.float16, "f32": np.float32, "s32": np.int32}
# Columns of tensor memory, and bytes of shared memory.
D, A, METADATA, A_SCALES, B_SCALES = 32, 320, 352, 384, 416
A_TILE, B_TILE = 1024, 20 * 1024


def pack(codes, bits):
    digits = np.unpackbits(codes[..., None], axis=-1, count=bits, bitorder="little")
    return np.packbits(digits.reshape(*codes.shape[:-1], -1), axis=-1, bitorder="little")


@dataclass
class Problem:
    kind: str = "f16"
    a: str = "f16"
    b: str = "f16"
    d: str = "f32"
    m: int = 128
    n: int = 32
    ctas: int = 1
    span: int = 128
    transposed: str = ""  # Holds "a" or "b".
    negated: str = ""
    a_in_tmem: bool = False
    sparse: bool = False
    selector: int = 0
    ws: bool = False
    first_lane: int = 0
    accumulate: bool = True
    d_shift: int = 0
    scale: str = ""  # The modifier, such as "block16".
    scale_type: str = "ue8m0"
    scale_ids: tuple[int, int] = (0, 0)
    k96: bool = False

    def set_up(self, run_ptx):
        """Fill a rig, and work out ``operands`` and ``product``."""
        self.rig = Rig(run_ptx, self.ctas, "sm_103a" if self.k96 else "sm_100a")
        self.nibbles = self.kind.startswith("mxf4")
        container = 4 if self.nibbles else max(TYPES[self.a][1], 8)
        stored_k = 96 if self.k96 else 256 // container
        a = self._values(self.a, (self.m, stored_k))
        b = self._values(self.b, (self.n, stored_k * (1 + self.sparse)))
        self._find_lanes()
        self.descriptors = self._place_a(a), self._place("b", B_TILE, b)
        a, b = a.astype(np.float64), b.astype(np.float64)
        if self.sparse:
            a = self._spread(a)
        if self.scale:
            count = (
                stored_k // int(self.scale[5:]) if "block" in self.scale else int(self.scale[-2])
            )
            a, b = self._scaled("a", a, count), self._scaled("b", b, count)
        self.operands = a, b
        self.product = (-1) ** len(self.negated) * a @ b.T
        self.initial = self.rig.rng.integers(-64, 64, self.product.shape).astype(OUTPUTS[self.d])
        self.store_d(self.rig.tmem, self.initial)
        return self

    def expected(self):
        tmem = self.rig.tmem.copy()
        self.store_d(tmem, self.product + self.accumulate * self.initial / 2**self.d_shift)
        return tmem

    def store_d(self, tmem, values):
        words = values.astype(OUTPUTS[self.d]).view("u2" if self.d == "f16" else "u4")
        for part, block in enumerate(np.split(words, self.lanes.shape[1], axis=1)):
            tmem[self.cta, self.lanes[:, part], D : D + block.shape[1]] = block

    def instruction_descriptor(self):
        codes = [1 if self.nibbles else TYPES[name][2] for name in (self.a, self.b)]
        bits = self.selector | self.sparse << 2 | codes[0] << 7 | codes[1] << 10
        bits |= ("a" in self.negated) << 13 | ("b" in self.negated) << 14
        bits |= ("a" in self.transposed) << 15 | ("b" in self.transposed) << 16
        bits |= self.n >> 3 << 17 | self.m >> 4 << 24
        if not self.scale:
            return bits | list(OUTPUTS).index(self.d) << 4
        bits |= self.scale_ids[0] << 29 | self.scale_ids[1] << 4 | self.k96 << 31
        return bits | (self.scale_type == "ue8m0") << 23

    def run(self, *, modifiers="", mask=(), zero_columns=None, flip=0):
        """``flip`` inverts bits of the instruction descriptor."""
        opcode = f"tcgen05.mma{'.ws' * self.ws}{'.sp' * self.sparse}"
        opcode += f".cta_group::{self.ctas}.kind::{self.kind}"
        opcode += f".block_scale.{self.scale}" if self.scale else ""

        def at(column, lane=self.first_lane):
            return f"[%tmem+{(lane << 16) + column}]"

        operands = [
            at(D),
            at(A) if self.a_in_tmem else "%a",
            "%b",
            self.sparse and at(METADATA),
            "%to",
            self.scale and f"{at(A_SCALES)}, {at(B_SCALES)}",
            mask and "{" + ", ".join(f"%v{i}" for i in range(len(mask))) + "}",
            "%yes" if self.accumulate else "%no",
            self.d_shift or (zero_columns and "%at"),
        ]
        code = f"mov.b32 %to, {self.instruction_descriptor() ^ flip:#x};"
        code += "".join(f"mov.b32 %v{i}, {word:#x};" for i, word in enumerate(mask))
        code += f"mov.b64 %at, {zero_columns or 0:#x};"
        code += f"{opcode}{modifiers} {', '.join(map(str, filter(None, operands)))};"
        self.rig.issue(code, *self.descriptors)
        return self.rig.tmem

    def _values(self, name, shape):
        """Small enough that every sum is exact, whatever the order of the additions."""
        if self.d == "s32":
            return self.rig.rng.integers(0, 256, shape, np.uint8).view(TYPES[name][0])
        return (self.rig.rng.integers(-6, 7, shape) / 2).astype(TYPES[name][0])

    def _find_lanes(self):
        """For each row: its CTA, and the lanes among which its columns are divided."""
        rows = self.m // self.ctas
        if rows == 64 and not self.ws and (self.ctas == 1 or self.sparse):
            lanes = self.first_lane + layout((16, 4), (1, 32))[:, None]
        else:
            lanes = np.arange(128).reshape(-1, rows).T
        self.cta, self.lanes = np.arange(self.m) // rows, np.tile(lanes, (self.ctas, 1))

    def _bytes(self, name, values):
        bits = TYPES[name][1]
        codes = np.ascontiguousarray(values).view(np.uint8)
        if bits >= 8 or self.nibbles:
            return pack(codes, min(bits, 8))
        chunks = pack(codes.reshape(*codes.shape[:-1], -1, 16), bits)
        padding = [(0, 0)] * codes.ndim + [(0, 16 - 2 * bits)]
        return np.pad(chunks, padding, constant_values=0xA5).reshape(codes.shape)

    def _place(self, which, start, values):
        shares = values.reshape(self.ctas, -1, values.shape[1])
        transposed = which in self.transposed
        rows = self._bytes(getattr(self, which), shares.swapaxes(1, 2) if transposed else shares)
        span = 1 if transposed and self.kind == "tf32" else self.span
        return self.rig.place(start, rows, span=span, mn_major=transposed)

    def _place_a(self, a):
        if not self.a_in_tmem:
            return self._place("a", A_TILE, a)
        codes = a.view(np.uint8)
        codes = pack(codes, 4) if self.nibbles else codes << 2 if self.a == "e2m1" else codes
        self._in_own_lanes(A, codes.view(np.uint32))
        return 0

    def _in_own_lanes(self, column, words):
        for lanes in self.lanes.T:
            self.rig.tmem[self.cta, lanes, column : column + words.shape[1]] = words

    def _spread(self, stored):
        """Pick the places of a sparse A's elements, write the metadata, and return A in full."""
        unit = 2 if self.nibbles else 1
        choices = [(0, 1), (0, 2), (0, 3), (1, 2), (1, 3), (2, 3)]
        if self.kind == "tf32":  # An element is two halves.
            choices = [(0, 1), (2, 3)]
        groups = stored.shape[1] if self.kind == "tf32" else stored.shape[1] // (2 * unit)
        places = self.rig.rng.choice(np.array(choices, np.uint8), (self.m, groups))
        codes = pack(places.reshape(self.m, -1), 2)
        if codes.shape[1] == 4:  # Rows r and r + 8 trade a half of their word.
            halves = codes.view(np.uint16).reshape(-1, 2, 8, 2).transpose(0, 3, 2, 1)
            codes = halves.reshape(self.m, 2)
        self._in_own_lanes(METADATA + self.selector, codes.view(np.uint32))
        if self.kind == "tf32":
            places = places[..., :1] // 2
        full = np.zeros((self.m, groups, 2 * places.shape[2], unit))
        np.put_along_axis(full, places[..., None], stored.reshape(*places.shape, unit), axis=2)
        return full.reshape(self.m, -1)

    def _scaled(self, which, values, count):
        dtype = ml_dtypes.float8_e8m0fnu if self.scale_type == "ue8m0" else TYPES["e4m3"][0]
        choices = [0.5, 1, 2, 4] if self.scale_type == "ue8m0" else [0.75, 1, 2.5, 3]
        scales = self.rig.rng.choice(choices, (len(values), count))
        codes = scales.astype(dtype).view(np.uint8)
        cells = self.rig.tmem.view(np.uint8).reshape(self.ctas, 4, 32, -1, 4)
        byte = self.scale_ids[which == "b"] + np.arange(count)
        for cta, quarter in np.ndindex(self.ctas, 4):
            if which == "a":
                share, first = np.split(codes, self.ctas)[cta], A_SCALES
            else:
                parts = self.lanes.shape[1]
                share, first = np.split(codes, parts)[quarter * parts // 4], B_SCALES
            row = np.arange(len(share))[:, None]
            column = first + row // 32 + byte // 4 * (8 if len(share) > 128 else 4)
            cells[cta, quarter, row % 32, column, byte % 4] = share
        return values * np.repeat(scales, values.shape[1] // count, axis=1)
