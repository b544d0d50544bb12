"""A checked run: the processes of ``tirx-sync run`` or of ``pytest --tirx-sim``.

Every Python process of the run imports this as it starts, so nothing here imports TVM or torch
before the program does.
"""
