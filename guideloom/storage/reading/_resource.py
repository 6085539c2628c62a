"""The life cycle that all readers share."""

from collections.abc import Callable
from typing import Any, Generic, Protocol, Self, TypeVar

from guideloom.errors import ClosedError


class Closable(Protocol):
    def close(self) -> None: ...


R = TypeVar("R", bound=Closable)


class Resource(Generic[R]):
    """Holds what `opener` returns, from open until close. If it is pickled while open, it opens again when loaded."""

    def __init__(self, opener: Callable[[], R]) -> None:
        self._opener = opener
        self._held: R | None = None

    @property
    def _opened(self) -> R:
        held = self._held
        if held is None:
            raise ClosedError("This reader is not open. Use it in a `with` block, or call open() first.")
        return held

    def _acquire(self) -> None:
        if self._held is None:
            self._held = self._opener()

    def _release(self) -> None:
        held = self._held
        self._held = None
        if held is not None:
            held.close()

    def __getstate__(self) -> tuple[Any, bool]:
        return self._opener, self._held is not None

    def __setstate__(self, state: tuple[Any, bool]) -> None:
        self._opener, was_open = state
        self._held = self._opener() if was_open else None


def held_by(resource: Resource[R]) -> R:
    """Return what an open resource holds. Raises `ClosedError` if it is not open."""
    return resource._opened


def opener_of(resource: Resource[R]) -> Callable[[], R]:
    """Return the function that a resource opens itself with."""
    return resource._opener


class SyncResource(Resource[R]):
    def open(self) -> Self:
        """Read the dataset's description, and return this reader. Shards are opened as they are needed."""
        self._acquire()
        return self

    def close(self) -> None:
        """Let go of the files. What was read stays valid."""
        self._release()

    def __enter__(self) -> Self:
        return self.open()

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncResource(Resource[R]):
    async def open(self) -> Self:
        """Read the dataset's description, and return this reader. Shards are opened as they are needed."""
        import asyncio

        await asyncio.to_thread(self._acquire)
        return self

    async def close(self) -> None:
        """Let go of the files. What was read stays valid."""
        import asyncio

        await asyncio.to_thread(self._release)

    async def __aenter__(self) -> Self:
        return await self.open()

    async def __aexit__(self, *_: object) -> None:
        await self.close()
