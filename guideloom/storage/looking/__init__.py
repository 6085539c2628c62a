"""Looking at a storage: `describe` and `find`, and how their results show in terminals and notebooks."""

from guideloom.storage.looking._html import Share, html_card
from guideloom.storage.looking._text import printable
