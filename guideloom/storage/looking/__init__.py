"""Looking at a storage: `describe` and `find`, and how results show in terminals and notebooks.

`_describe` measures what `_summary` holds and shows. `_find` makes what `_hits` holds and shows, from the records that
`_scan` reads and `_needles` matches. `_result`, `_text` and `_html` are the display, which views use too.
"""

from guideloom.storage.looking._describe import describe_storage
from guideloom.storage.looking._find import DatasetUse, Query, find_hits, find_in_storage, indices_with_id
from guideloom.storage.looking._hits import Hit, Hits, origin_in_words
from guideloom.storage.looking._html import (
    Html,
    Share,
    caption,
    card,
    fact_table,
    html_card,
    indented,
    passage,
    share_chart,
    table,
)
from guideloom.storage.looking._result import Result
from guideloom.storage.looking._scan import TextMatch
from guideloom.storage.looking._summary import StorageSummary
from guideloom.storage.looking._text import counted, printable
