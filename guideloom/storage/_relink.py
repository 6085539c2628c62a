# ruff: noqa
from guideloom.storage.selecting import relink
