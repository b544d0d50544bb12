"""Chains within one CTA, whose warps also use wgmma or tensor memory."""

from __future__ import annotations

from collections.abc import Sequence

from .chain import Chain, Group
from .program import TILE_BYTES, Address, Launch, Thread

_TILE = {"source": Address(0, 0), "size": TILE_BYTES}


class _WarpChain(Chain):
    LAYOUTS = ("warps",)
    LONGEST = 3  # More could run out of mbarriers.

    def _begin(self) -> None:
        self._relaunches, self._shared, self._inits = 0, 0.9, 0
        self.launches.append(Launch(warps=6))
        self.live += [Thread(0, 0, 0, 0, warp, 0) for warp in self._warps()]

    def _may_exit(self, thread: Thread) -> bool:
        return False

    def _fence_for_tile(self, holders: Group) -> None:
        if not self._writers_fence:
            self._add("fence.proxy", holders, proxy="async")


class WgmmaChain(_WarpChain):
    def _warps(self) -> Sequence[int]:
        return range(self.rng.randint(4, 6))

    def _group(self, candidates: Sequence[Thread]) -> Group:
        return tuple(self.live[:4]) if self._chance(0.45) else (self.rng.choice(candidates),)

    def _use(self, holders: Group) -> None:
        if len(holders) == 1:
            return super()._use(holders)
        self._used = True
        self._fence_for_tile(holders)
        self._add("wgmma", holders, **_TILE)
        return self._commit_and_wait("wgmma", holders)

    def _hand_over(self, senders: Group, receivers: Group) -> Group:
        if self._used and not self._looping and self._chance(0.5):
            senders = (self.rng.choice(senders),)  # Its wait has covered the warpgroup.
        return super()._hand_over(senders, receivers)

    def _end(self, holders: Group) -> None:
        self._use(holders)
        self._add("wgmma.wait_group", self.live[:4])


class TensorChain(_WarpChain):
    def _warps(self) -> Sequence[int]:
        return sorted(self.rng.sample([0, 1, 4, 5], self.rng.randint(2, 3)))

    def _use(self, holders: Group) -> None:
        if self._chance(0.25) or self._reduced:
            return super()._use(holders)
        self._used = True
        self._add("tcgen05.fence::after_thread_sync", holders)
        op = self.rng.choice(["ld", "st", "mma"]) if len(holders) == 1 else "ld"
        if op == "mma":
            self._commit(holders, holders)
        else:
            self._add(f"tcgen05.{op}", holders, value=self.rng.choice([0, 0, 4]))
            self._add(f"tcgen05.wait::{op}", holders)
        return self._add("tcgen05.fence::before_thread_sync", holders)

    def _commit(self, issuer: Group, waiters: Group) -> None:
        self._fence_for_tile(issuer)
        for op in self.rng.choice([["mma"], ["cp"], ["cp", "mma"], ["mma", "mma"]]):
            self._add(
                f"tcgen05.{op}", issuer, value=self.rng.choice([0, 4]) * (op == "cp"), **_TILE
            )
        on = {"mbarrier": Address(next(self._mbarriers), 0)}
        self._add("tcgen05.commit", issuer, **on)
        self._add("mbarrier.wait", waiters, sem="acquire", scope="cta", **on)

    def _mbarrier(self, senders: Group, receivers: Group) -> None:
        if len(senders) > 1 or self._chance(0.4):
            return super()._mbarrier(senders, receivers)
        self._add("tcgen05.fence::after_thread_sync", senders)
        return self._commit(senders, receivers)

    def _end(self, holders: Group) -> None:
        self._use(holders)
        last = self._hand_over(holders, (self.rng.choice(self.live),))
        self._add("tcgen05.dealloc", last)
