"""A checked run puts this folder on ``PYTHONPATH``, so each Python process runs this at startup."""

import importlib
import importlib.util
import os
import sys

_here = os.path.dirname(__file__)
sys.path[:] = [folder for folder in sys.path if folder != _here]

if importlib.util.find_spec("tirx_sync"):  # A child may be the Python of another environment.
    importlib.import_module("tirx_sync._run.member").join_inherited()

# The environment's own module of this name, which this one hides.
_self = sys.modules.pop(__name__)
if importlib.util.find_spec(__name__):
    importlib.import_module(__name__)
else:
    sys.modules[__name__] = _self
