"""What is done to a whole dataset: `verify`, `upgrade`, `merge`, and converting token files."""

from guideloom.storage.maintain._commands import convert
