# ruff: noqa
from guideloom.storage.reading import Part, parts_of, read_part
