"""A process's connections to stores, and the retries.

Every request runs on one event loop, in a background thread. So downloads go on while the caller trains, and blocking
and awaiting readers share their connections. A forked child leaves all of that alone and starts its own.
"""

from __future__ import annotations

import asyncio
import os
import selectors
import threading
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from concurrent.futures import Future
from itertools import count
from typing import Any, Generic, TypeVar
from weakref import WeakValueDictionary

from guideloom.errors import GuideLoomError, ReadError
from guideloom.io._remote.connect import connect
from guideloom.io._remote.drivers import Driver, Info, Settings
from guideloom.io._remote.faults import LONGEST_WAIT, WrongReply, diagnose, pause
from guideloom.io._url import Url

T = TypeVar("T")


class _Process:
    def __init__(self) -> None:
        # An epoll set is shared with forked children, and one that closes its copy of a socket would deafen ours.
        self.loop = asyncio.SelectorEventLoop(getattr(selectors, "PollSelector", selectors.SelectSelector)())
        self.connections: WeakValueDictionary[object, _Connection] = WeakValueDictionary()
        self.recent: deque[_Connection] = deque(maxlen=8)  # Kept while no reader is open, since making one is slow.


# A child holds on to what it inherits, so that it never closes what its parent is using.
_processes: dict[int, _Process] = {}
_inherited: list[_Connection] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        after_in_child=lambda: _inherited.extend(c for p in _processes.values() for c in p.connections.values())
    )


def _process() -> _Process:
    if os.getpid() not in _processes:
        process = _Process()
        if _processes.setdefault(os.getpid(), process) is process:
            threading.Thread(target=process.loop.run_forever, name="guideloom-remote", daemon=True).start()
    return _processes[os.getpid()]


class LoopFuture(Generic[T]):
    """Work under way on the loop. Call it to wait for the result, or drop it to cancel the work."""

    def __init__(self, work: Callable[[], Coroutine[Any, Any, T]]) -> None:
        async def start() -> T:  # Made late, since a coroutine that is cancelled before its start gives a warning.
            return await work()

        self._owner = os.getpid()
        self.future: Future[T] = asyncio.run_coroutine_threadsafe(start(), _process().loop)

    def __call__(self) -> T:
        if self._owner != os.getpid():
            raise ReadError("This read was begun before a fork. Start a new loop over the data in this process.")
        return self.future.result()

    def done(self) -> bool:
        return self.future.done()

    def __del__(self, pid: Callable[[], int] = os.getpid) -> None:
        if self._owner == pid():
            self.future.cancel()


async def all_of(works: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Run side by side. The first failure ends the others, and is raised as it is."""
    tasks = [asyncio.ensure_future(work) for work in works]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


class _Connection:
    def __init__(self, url: Url, settings: Settings) -> None:
        self._url, self._settings = url, settings
        self._connecting = asyncio.Lock()
        self.slots = asyncio.Semaphore(settings.concurrency)  # First come, first served: earlier batches go first.
        self.chunks = asyncio.Semaphore(settings.concurrency)  # On their way into a cache, whose disk may be slow.
        self.current: Driver | None = None
        self.has_answered = False

    async def driver(self) -> Driver:
        async with self._connecting:
            if self.current is None:
                self.current = await asyncio.to_thread(connect, self._url, self._settings, asyncio.get_running_loop())
            return self.current


class Remote:
    """One object or folder of a store. Its coroutines must run on the loop, through `LoopFuture`."""

    def __init__(self, url: Url, settings: Settings, retries: int) -> None:
        self.url, self._settings, self._retries = url, settings, retries
        self._key = (url.root(), repr(url.options), settings)
        self._name: str | None = None
        self._kept: _Connection | None = None

    @property
    def connection(self) -> _Connection:
        process = _process()
        connection = process.connections.get(self._key)
        if connection is None:
            connection = process.connections[self._key] = _Connection(self.url, self._settings)
            process.recent.append(connection)
        self._kept = connection
        return connection

    async def request(self, verb: str, attempt: Callable[[Driver, str], Awaitable[T]], failure: str = "") -> T:
        """Make a request until it works or is hopeless. No library's own error gets out: it may hold a secret.

        `failure` replaces the first words of the error.
        """
        connection, driver, waited = self.connection, None, 0.0
        async with connection.slots:  # Held while pausing too, which eases the load on a store that is struggling.
            for retry in count():
                try:
                    driver = connection.current or await connection.driver()
                    self._name = self._name or driver.name(self.url)
                    result = await attempt(driver, self._name)
                except GuideLoomError:
                    raise
                except Exception as error:
                    fault = diagnose(error, self.url)
                else:
                    connection.has_answered = True
                    return result
                connection.has_answered |= fault.answered
                if fault.is_final(retry, self._retries, connection.has_answered):
                    break
                waited += fault.wait
                if waited > LONGEST_WAIT:
                    asked = (
                        f"and asks for a wait of {waited:,.0f} s in all, which is over the limit of {LONGEST_WAIT} s"
                    )
                    fault = fault._replace(reason=f"{fault.reason}, {asked}", advice="Try again later.")
                    break
                if fault.renew and connection.current is driver:
                    connection.current = None
                await asyncio.sleep(fault.wait + pause(retry))
        kind = fault.kind or (ReadError if verb in ("read", "list") else OSError)
        tries = f" in {retry + 1} tries" if retry else ""
        failure = failure or f"Could not {verb} {self.url.path}{tries}"
        raise kind(f"{failure}: {fault.reason}. {fault.advice}")

    async def describes_replies(self) -> bool:
        """Say whether each range comes with the object's size and version."""

        async def attempt(driver: Driver, name: str) -> bool:
            return driver.describes_replies

        driver = self.connection.current
        return driver.describes_replies if driver else await self.request("read", attempt)

    async def info(self) -> Info:
        return await self.request("read", lambda driver, name: driver.info(name))

    async def range(self, start: int, size: int, check: Callable[[Info], None]) -> tuple[bytes, Info]:
        """Read exactly `size` bytes. `check` sees what each reply says of the object, and may raise."""

        async def attempt(driver: Driver, name: str) -> tuple[bytes, Info]:
            data, info = await driver.range(name, start, size)
            check(info)
            if len(data) != size:
                raise WrongReply(f"{len(data):,} bytes came for the {size:,} at byte {start:,}")
            return data, info

        return await self.request("read", attempt)
