"""The block checksums of remote files.

Requesting each read's checksums would double the requests. So checksums are fetched in large pages and kept, if all of
a dataset's pages fit into what is left of the process's allowance. A larger dataset keeps none, since most pages would
be fetched for just one read.
"""

import weakref
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any, TypeAlias

from guideloom._core import Ints
from guideloom._io.remote._connections import SharedWork

_PAGE = 2**20
_KEPT_BYTES = 128 * 2**20  # For the process. These cover 32 GiB of data.

FetchRange: TypeAlias = Callable[[int, int, int], Coroutine[Any, Any, bytes]]  # Takes a file, a start and a size.

_allowances: weakref.WeakKeyDictionary["ChecksumPages", int] = weakref.WeakKeyDictionary()


class ChecksumPages:
    """The pages that are kept of one dataset's checksum files. Use it only on the event loop."""

    def __init__(self, sizes: Ints) -> None:
        self._sizes = sizes
        self._pages: dict[tuple[int, int], bytes] = {}
        self._shared = SharedWork()

    def held(self, file: int, start: int, size: int) -> bytes:
        """Return a range without waiting, if it lies in one page that is kept, and otherwise no bytes."""
        skipped = start % _PAGE
        page = self._pages.get((file, start - skipped), b"")
        return page[skipped : skipped + size] if skipped + size <= len(page) else b""

    async def read(self, download: FetchRange, file: int, start: int, size: int, *, anew: bool) -> bytes:
        """Return a range of a checksum file. With `anew`, the kept pages are in doubt, and are fetched again."""
        if self not in _allowances:
            needed = int(self._sizes.sum())
            _allowances[self] = needed if sum(_allowances.values()) + needed <= _KEPT_BYTES else 0
        if not _allowances[self]:
            return await download(file, start, size)
        parts = []
        for page in range(start - start % _PAGE, start + size, _PAGE):
            if anew or (file, page) not in self._pages:
                fetch = partial(download, file, page, min(_PAGE, int(self._sizes[file]) - page))
                self._pages[file, page] = await self._shared.once((file, page), fetch)
            parts.append(self._pages[file, page][max(0, start - page) : start + size - page])
        return b"".join(parts)
