"""Choosing a product's tile, cluster and cut along K from its shape, by a model of its time."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ...protocols import StreamK
from .tiling import BLACKWELL, MOST_STAGES, ROWS, SHARED_ROOM, SPAN, WGMMA_ROWS, Family, Tiling


class Options(NamedTuple):
    """What a caller has fixed."""

    split_k: int | None = None
    cta_group: int | None = None
    tile_n: int | None = None
    sm_count: int | None = None


class Product(NamedTuple):
    m: int
    n: int
    k: int
    itemsize: int
    narrow_result: bool = True  # Of 16 bits, which can be stored transposed.

    def extents(self, tiling: Tiling) -> tuple[int, int]:
        """The rows and columns that the kernel computes."""
        return (self.n, self.m) if tiling.swapped else (self.m, self.n)

    def tiles(self, tiling: Tiling) -> int:
        m, n = self.extents(tiling)
        return ceil(m, tiling.shape[0]) * ceil(n, tiling.shape[1])

    def steps(self, tiling: Tiling) -> int:
        return ceil(self.k * self.itemsize, tiling.depth * SPAN)


class Plan(NamedTuple):
    """A launch. ``whole`` and ``splits`` are ``StreamK``'s; ``slots`` is 0 if no tile is cut."""

    tiling: Tiling
    clusters: int
    whole: int
    splits: int = 0
    slots: int = 0


class Costs(NamedTuple):
    """In nanoseconds, fitted to the times of plans on an H200. A span is 128 bytes of a row.

    ``benchmarks/gemm_fit.py`` times plans on a GPU, and fits these again.
    """

    launch: float = 1400
    mma: float = 0.0187  # For each element of a tile, and span of K.
    power: float = 0.0222  # The same over the whole GPU, at the clock that its power allows.
    shared: float = 0.41  # For each span that an SM's shared memory takes or gives.
    multicast: float = 0.333  # More, if it is multicast.
    stage: float = 141  # The least time of a stage.
    cluster_stage: float = 171
    span: float = 0.0919  # TMA's time for each span,
    edge: float = 5.22  # and more for one that it fills in beyond the edge.
    latency: float = 864  # Of a load.
    l2: float = 0.00792  # For each span that any SM fetches.
    misaligned: float = 2.36  # The factor on that, where spans straddle cache lines.
    drift: float = 0.124  # The exponent of a loss over a long K, as SMs that share operands part.
    fill: float = 0.000984  # More for each that comes from memory.
    memory: float = 0.0264  # For each span of B.
    reread: float = 1.5  # The factor on that, for each doubling of the clusters that fetch it.
    activations: float = 0.025  # For each span of A, which is more often in L2.
    uneven: float = 0.497  # The exponent of a loss where only some pairs of SMs have two CTAs.
    store: float = 0.00187  # For each element of a tile.
    box: float = 63.8  # For each box of a warp's stores.
    last_store: float = 0.0085  # More for the last tile, since no MMA follows it.
    cut: float = 993  # For adding a tile's shares.
    share: float = 34.1  # More for each share,
    share_element: float = 0.0586  # and for each element of each.
    cta: float = 6.17  # To start each.
    cluster: float = 97.7


COSTS = Costs()
_SWAPPED_M = range(129, 1024)  # Others gain little from a closer fit.
_SWAPPED_LOSS = 1.05  # For stores of only 32 bytes a row.
_SLOW_WIDTHS = (16, 48)  # A step of these was measured to take as long as one of the next.
_WIDEST_OF_THREE = 192  # Three warpgroups have fewer registers each.


def ceil(total: int, size: int) -> int:
    return -(-total // size)


@functools.lru_cache(maxsize=4096)
def choose(family: Family, product: Product, options: Options) -> Plan:
    options = Options(*(value and int(value) for value in options))
    best = min(candidates(family, product, options), key=lambda plan: estimate(product, plan))
    return with_slots(product, best)


def with_slots(product: Product, plan: Plan) -> Plan:
    if plan.whole == (tiles := product.tiles(plan.tiling)):
        return plan
    slots = StreamK.slots(tiles, plan.clusters, whole=plan.whole, splits=plan.splits)
    return plan._replace(slots=slots)


def candidates(family: Family, product: Product, options: Options) -> Iterator[Plan]:
    sms = options.sm_count or family.sms
    if family is BLACKWELL:
        splits = min(options.split_k or 1, ceil(product.k * product.itemsize, SPAN))
        ctas, width, _ = blackwell_tiles(*product[:2], lambda _: sms, splits, *options[1:3])
        tilings = [Tiling(family, ROWS, width, (ctas, 1))]
    else:
        tilings = list(_hopper_tilings(family, product, options))
        if product.narrow_result and product.m in _SWAPPED_M and not any(options[:3]):
            mirrored = _hopper_tilings(family, product._replace(m=product.n, n=product.m), options)
            tilings += [tiling._replace(swapped=True) for tiling in mirrored if not tiling.most_m]
    for tiling in tilings:
        if tiling.ctas <= sms:
            yield from _cuts(product, tiling, sms // tiling.ctas, options.split_k)


def blackwell_tiles(
    m: int,
    n: int,
    sms_for: Callable[[int], int],
    splits: int = 1,
    ctas: int | None = None,
    tile_n: int | None = None,
) -> tuple[int, int, int]:
    """``cta_group``, ``tile_n`` and ``clusters``, if tiles of each width may take so many SMs."""
    group = ctas or (2 if m > ROWS and sms_for(min(BLACKWELL.widths)) > 1 else 1)

    def work(width: int) -> int:
        return ceil(m, ROWS * group) * ceil(n, width) * splits

    def rows_loaded(width: int) -> int:
        """By the busiest SM, for each step along K. Loads take at least as long as the MMAs."""
        return ceil(work(width), sms_for(width) // group) * (ROWS + width // group)

    width = tile_n or min((w for w in BLACKWELL.widths if sms_for(w) >= group), key=rows_loaded)
    return group, width, min(work(width), sms_for(width) // group)


def _hopper_tilings(family: Family, product: Product, options: Options) -> Iterator[Tiling]:
    m, fp8 = product.m, product.itemsize == 1
    usual = [width for width in family.widths_for(product.itemsize) if width not in _SLOW_WIDTHS]
    widths = [options.tile_n] if options.tile_n else usual
    if options.cta_group:
        for width in widths:
            yield Tiling(family, ROWS, width, (options.cta_group, 1))
        return
    for groups, width in itertools.product((1, 2, 3), widths):
        rows = groups * WGMMA_ROWS
        fits = groups < 3 or width * (1 + fp8) <= _WIDEST_OF_THREE
        if not fits or m <= rows - WGMMA_ROWS or (groups == 3 and options.split_k not in (None, 1)):
            continue
        most_m = 0 if m > rows else 16 if m <= 16 else ceil(m, 32) * 32
        for cluster in [(1, 1), (1, 2), (2, 1)][: 2 if most_m else 3]:
            tiling = Tiling(family, rows, width, cluster, 1, most_m)
            yield tiling
            if tiling.stage_bytes <= 192 * SPAN and not fp8 and not options.split_k:
                yield tiling._replace(depth=2)


def _cuts(product: Product, tiling: Tiling, workers: int, split_k: int | None) -> Iterator[Plan]:
    tiles, steps = product.tiles(tiling), product.steps(tiling)
    if (splits := min(split_k or 1, steps)) > 1:
        yield Plan(tiling, min(workers, tiles * splits), 0, splits)
        return
    yield Plan(tiling, min(workers, tiles), tiles)
    waves, left = divmod(tiles, workers)
    if split_k or not left or tiling.rows > ROWS:  # Three warpgroups have no registers to spare.
        return
    most = min(workers // left, steps)
    for splits in sorted({2, most // 2, most}):
        if 2 <= splits <= most:
            yield Plan(tiling, workers if waves else left * splits, tiles - left, splits)
    if workers // 2 < tiles and 2 <= steps < 2**31 // (2 * workers):
        yield Plan(tiling, workers, max(waves - 1, 0) * workers)


def estimate(product: Product, plan: Plan, costs: Costs = COSTS) -> float:
    """The plan's time in nanoseconds: the busiest SM's, or that of what all the SMs share."""
    tiling, tiles, steps = plan.tiling, product.tiles(plan.tiling), product.steps(plan.tiling)
    waves, cut = ceil(plan.whole, plan.clusters), tiles - plan.whole
    elements = min(product.extents(tiling)[0], tiling.rows) * tiling.columns
    share = costs.share + costs.share_element * elements
    busiest, sums = waves * steps, 0.0
    if cut and plan.splits:
        rounds = ceil(cut * plan.splits, plan.clusters)
        busiest += rounds * ceil(steps, plan.splits)
        sums = rounds * (costs.cut + plan.splits * share)
    elif cut:  # Each worker hands over one share, and adds up another tile's.
        busiest += ceil(cut * steps, plan.clusters)
        sums = 2 * costs.cut + (3 + (cut < plan.clusters)) * share
    stored = waves + bool(cut)
    stores = elements * (costs.store * stored + costs.last_store)
    stores += costs.box * tiling.columns / _box(tiling) * stored**0.5
    start = costs.launch + costs.cta * plan.clusters * tiling.ctas
    start += costs.cluster * (tiling.ctas > 1)
    loop = _soft_max(busiest * _stage(product, plan, costs), *_shared(product, plan, costs))
    return (start + loop + sums + stores) * (_SWAPPED_LOSS if tiling.swapped else 1)


def _stage(product: Product, plan: Plan, costs: Costs) -> float:
    """The time of one stage on one SM."""
    tiling, (x, y), (m, n) = plan.tiling, plan.tiling.cluster, product.extents(plan.tiling)
    readers = 1 if tiling.family is BLACKWELL else tiling.rows // WGMMA_ROWS
    moved = tiling.a_rows + tiling.b_rows + tiling.rows + readers * tiling.b_rows
    multicast = tiling.a_rows * (y > 1) + tiling.b_rows * (x > 1)
    stages = min((SHARED_ROOM - 2 * SPAN * tiling.rows) // tiling.stage_bytes, MOST_STAGES)
    # A tile moves inward to within a box of the edge, and a CTA of many tiles has few such.
    beyond = max(tiling.a_rows - m, -m % 16) / y
    beyond += max(tiling.columns - n, -n % _box(tiling)) / x
    beyond /= ceil(product.tiles(tiling), plan.clusters)
    return _soft_max(
        tiling.depth * costs.mma * _mma_work(tiling),
        tiling.depth * (costs.shared * moved + costs.multicast * multicast),
        tiling.depth * (costs.span * (tiling.a_rows + tiling.b_rows) + costs.edge * beyond),
        costs.cluster_stage if tiling.ctas > 1 else costs.stage,
        costs.latency / (stages - 1.5),  # The MMAs hold the others.
    )


def _shared(product: Product, plan: Plan, costs: Costs) -> tuple[float, float, float]:
    """The times that the whole GPU's power, L2 and memory allow."""
    tiling, (x, y), (m, n) = plan.tiling, plan.tiling.cluster, product.extents(plan.tiling)
    k, itemsize = product.k, product.itemsize
    row, ctas = k * itemsize / SPAN, plan.clusters * tiling.ctas
    work = product.tiles(tiling) * tiling.ctas * product.steps(tiling) * tiling.depth
    fetched = work * (tiling.a_rows / y + tiling.columns / x)
    fetched *= (
        min(max(product.steps(tiling) * tiling.depth / max(plan.splits, 1) / 32, 1), 4)
        ** costs.drift
    )
    fetched *= costs.misaligned if k * itemsize % SPAN else 1
    a_factor, b_factor = (
        costs.reread ** math.log2(min(ceil(extent, tile), 6))
        for extent, tile in ((n, tiling.shape[1]), (m, tiling.shape[0]))
    )
    streamed = row * (costs.memory * b_factor * n + costs.activations * a_factor * m)
    if 2 * ctas > tiling.family.sms:
        streamed *= max(tiling.family.sms / ctas, 1) ** costs.uneven
    power = costs.power * work * _mma_work(tiling) / tiling.family.sms
    return power, costs.l2 * fetched + costs.fill * row * (m + n), streamed


def _mma_work(tiling: Tiling) -> float:
    """A tile's elements, as on Hopper. Blackwell's MMAs are taken to be twice as fast."""
    return tiling.rows * tiling.columns / (2 if tiling.family is BLACKWELL else 1)


def _box(tiling: Tiling) -> int:
    """The columns of one TMA store."""
    return min(64, tiling.columns & -tiling.columns)


def _soft_max(*times: float) -> float:
    """The largest, and a little more as others come near it, since no overlap is perfect."""
    return float(sum(time**6 for time in times) ** (1 / 6))
