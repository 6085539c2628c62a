"""Where `guideloom/__init__.py` finds `Problem`."""

from guideloom.storage.shards.check import Problem as Problem
