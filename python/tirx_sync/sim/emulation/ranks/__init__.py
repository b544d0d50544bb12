"""The ranks of a distributed program, as threads of one process that take turns."""

from .job import Job, Rank
from .variables import Variable, attribute

__all__ = ["Job", "Rank", "Variable", "attribute"]
