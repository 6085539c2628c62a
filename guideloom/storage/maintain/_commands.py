"""Where `guideloom/__init__.py` finds `merge` and `upgrade`."""

from guideloom.storage.maintain._merge import merge as merge
from guideloom.storage.maintain._upgrade import upgrade as upgrade
