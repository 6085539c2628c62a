"""How a loader's repr shows its source."""

from typing import Any

from guideloom.storage import Storage
from guideloom.views import View


def source_repr(source: Any) -> str:
    """Return the repr of a view or a storage. Name only the type of anything else: its repr may be huge or secret."""
    return repr(source) if isinstance(source, View | Storage) else f"<{type(source).__name__}>"
