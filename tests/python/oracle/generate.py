"""Random programs. Most are a chain of sound hand-overs, of which some are then weakened."""

from __future__ import annotations

import random

from .chain import Chain
from .matrix_chains import TensorChain, WgmmaChain
from .mutate import lengthen, weaken
from .program import Program
from .small import generate_small, generate_warps

_SMALL, _WARPS, _WEAKENED, _LENGTHENED = 0.06, 0.1, 0.9, 0.03
CHAINS = [Chain] * 10 + [WgmmaChain, TensorChain]


def generate(seed: int) -> Program:
    """About half of the programs race, most of them on a few pairs of lines."""
    rng = random.Random(seed)
    if (draw := rng.random()) < _SMALL:
        return generate_small(seed, logs=True)
    if draw < _SMALL + _WARPS:
        return generate_warps(seed)
    chain = rng.choice(CHAINS)(rng)
    program = chain.program
    if rng.random() < _WEAKENED:
        idioms = rng.choice([0.15, 0.15, 0.6])
        for _ in range(rng.choice([1, 2, 3, 3, 4, 5])):
            program = weaken(program, rng, keep_waits=chain.reuses, idioms=idioms)
    return lengthen(program, rng) if rng.random() < _LENGTHENED else program
