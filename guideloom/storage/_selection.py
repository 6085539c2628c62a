# ruff: noqa
from guideloom.storage._storage import Selection
