"""A process's connections to stores.

Every request runs on one event loop, in a background thread. So downloads go on while the caller trains, and blocking
and awaiting readers share their connections. A forked child leaves all of that alone and starts its own.
"""

from __future__ import annotations

import asyncio
import os
import selectors
import threading
from collections import deque
from collections.abc import Callable, Coroutine, Iterable
from concurrent.futures import Future
from functools import partial
from typing import Any, Generic, TypeVar
from weakref import WeakValueDictionary

import fsspec

from guideloom._io._url import Url
from guideloom._io.remote._drivers import BlockingDriver, FilesystemDriver
from guideloom._io.remote._s3 import s3_driver
from guideloom._io.remote._settings import RequestSettings
from guideloom._io.remote._web import web_driver
from guideloom.errors import MissingExtraError, ReadError

T = TypeVar("T")

_LOCAL_THREADS = 16
_REMOTE_THREADS = 8  # Each may log in, and an SSH server takes ten logins at a time.
_NAMES_ANOTHER = {"fo", "fs", "target_protocol"}  # The options by which an archive or a cache is given its source.


class _ProcessLoop:
    """One process's event loop, and the connections that run on it."""

    def __init__(self) -> None:
        # An epoll set is shared with forked children, and one that closes its copy of a socket would deafen ours.
        self.loop = asyncio.SelectorEventLoop(getattr(selectors, "PollSelector", selectors.SelectSelector)())
        self.connections: WeakValueDictionary[object, Connection] = WeakValueDictionary()
        self.recent: deque[Connection] = deque(maxlen=8)  # Kept after readers close, since connecting is slow.

    def connection(self, key: object, url: Url, settings: RequestSettings) -> Connection:
        connection = self.connections.get(key)
        if connection is None:
            connection = self.connections[key] = Connection(url, settings)
            self.recent.append(connection)
        return connection


_processes: dict[int, _ProcessLoop] = {}
_inherited: list[Connection] = []


def _keep_inherited() -> None:
    """Hold on to the parent's connections, so that a child never closes what its parent is using."""
    for process in _processes.values():
        _inherited.extend(process.connections.values())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_keep_inherited)


def process_loop() -> _ProcessLoop:
    """Return this process's loop, and start its thread at the first call."""
    if os.getpid() not in _processes:
        process = _ProcessLoop()
        if _processes.setdefault(os.getpid(), process) is process:
            threading.Thread(target=process.loop.run_forever, name="guideloom-remote", daemon=True).start()
    return _processes[os.getpid()]


class LoopFuture(Generic[T]):
    """Work under way on the loop. Call it to wait for the result, or drop it to cancel the work."""

    def __init__(self, work: Callable[[], Coroutine[Any, Any, T]]) -> None:
        async def start() -> T:  # Made late, since a coroutine that is cancelled before its start gives a warning.
            return await work()

        self._owner = os.getpid()
        self.future: Future[T] = asyncio.run_coroutine_threadsafe(start(), process_loop().loop)

    def __call__(self) -> T:
        if self._owner != os.getpid():
            raise ReadError("This read was begun before a fork. Start a new loop over the data in this process.")
        return self.future.result()

    def __del__(self, pid: Callable[[], int] = os.getpid) -> None:
        if self._owner == pid():
            self.future.cancel()


async def all_of(works: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Run coroutines side by side. The first failure cancels the others, and is raised unwrapped."""
    tasks = [asyncio.ensure_future(work) for work in works]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


class SharedWork:
    """Lets all callers that need the same thing at the same time share one request for it."""

    def __init__(self) -> None:
        self._tasks: dict[tuple[int, object], asyncio.Task[Any]] = {}

    async def once(self, name: object, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """Run `work`, unless work of this name is under way, and return its result."""
        key = (os.getpid(), name)
        if key not in self._tasks:
            self._tasks[key] = asyncio.create_task(work())
            self._tasks[key].add_done_callback(partial(self._forget, key))
        result: T = await asyncio.shield(self._tasks[key])
        return result

    def _forget(self, key: tuple[int, object], task: asyncio.Task[Any]) -> None:
        del self._tasks[key]
        if not task.cancelled():
            task.exception()  # If all who waited have gone, asyncio would log it.


class Connection:
    """What all requests to one store share: its driver, and the limits on how many are in flight."""

    def __init__(self, url: Url, settings: RequestSettings) -> None:
        self._url, self._settings = url, settings
        self._connecting = asyncio.Lock()
        self.slots = asyncio.Semaphore(settings.concurrency)  # First come, first served: earlier batches go first.
        self.chunks = asyncio.Semaphore(settings.concurrency)  # On their way into a cache, whose disk may be slow.
        self.current: FilesystemDriver | None = None  # Set it to None to connect anew, with fresh credentials.
        self.has_answered = False

    async def driver(self) -> FilesystemDriver:
        async with self._connecting:
            if self.current is None:
                self.current = await asyncio.to_thread(_connect, self._url, self._settings, asyncio.get_running_loop())
            return self.current


def _connect(url: Url, settings: RequestSettings, loop: asyncio.AbstractEventLoop) -> FilesystemDriver:
    """Make a driver, which may block. Its filesystem is new: a shared one has a listing cache that never expires."""
    protocol = url.protocols[0]
    options = {**url.filesystem_options(), "skip_instance_cache": True}
    try:
        if len(url.protocols) > 1:
            return _blocking_driver(url, options, settings)
        if url.is_web:
            return web_driver(protocol, options | {"loop": loop}, settings)
        if protocol in ("s3", "s3a"):
            return s3_driver(protocol, options | {"loop": loop}, settings)
        if fsspec.get_filesystem_class(protocol).async_impl:
            options |= {"loop": loop, "use_listings_cache": False}
            return FilesystemDriver(fsspec.url_to_fs(url.root(), **options)[0], settings.timeout)
        return _blocking_driver(url, options, settings)
    except MissingExtraError:
        raise
    except ImportError as error:
        raise MissingExtraError(f"{url.path} needs a package that is not installed: {error}") from None


def _blocking_driver(url: Url, options: dict[str, Any], settings: RequestSettings) -> FilesystemDriver:
    protocol = url.protocols[0]
    is_wrapper = len(url.protocols) > 1 or not _NAMES_ANOTHER.isdisjoint(options)
    threads = _LOCAL_THREADS if protocol == "file" else _REMOTE_THREADS
    # Several wrappers would each fetch their source. In memory, a create is exclusive only on one thread.
    if is_wrapper or protocol == "memory":
        threads = 1

    def make() -> Any:
        return fsspec.url_to_fs(url.root(), **options)[0]

    return BlockingDriver(make, settings.timeout, min(threads, settings.concurrency), is_wrapper=is_wrapper)
