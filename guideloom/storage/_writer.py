# ruff: noqa
from guideloom.storage.writing import Writer
