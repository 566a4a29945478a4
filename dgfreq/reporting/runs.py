"""Moved to `dgfreq.runs.collect`."""

from dgfreq.runs.collect import collect as collect
from dgfreq.runs.collect import distinct_names as distinct_names
