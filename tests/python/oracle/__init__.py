"""A reference of the PTX memory model, and the race detector and the search held against it.

``program`` is the one program type. ``events``, ``model`` and ``tensor_memory`` are the ISA's
definitions. ``outcomes`` enumerates what they allow, and ``residency`` finds hangs. ``generate``,
``small`` and ``litmus`` make programs, and ``simulate`` runs them. ``compare`` judges the findings,
and ``proofs`` the verdicts of ``sim.verify``. With tests/python on ``PYTHONPATH``::

    python -m oracle 0 100000           # the first seed, and how many programs
    python -m oracle 0 10000 --verify   # the same for the search
    python -m oracle.litmus FOLDER      # the reference against published verdicts
"""
