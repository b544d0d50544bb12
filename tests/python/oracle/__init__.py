"""A reference of the PTX memory model, and the race detector held against it.

``program`` is the one program type. ``events`` and ``model`` are the ISA's definitions, and
``outcomes`` enumerates what they allow. ``generate`` and ``litmus`` make programs, ``simulate``
runs them, and ``compare`` judges the findings. With tests/python on ``PYTHONPATH``::

    python -m oracle 0 100000        # the first seed, and how many programs
    python -m oracle.litmus FOLDER   # the reference against published verdicts
"""
