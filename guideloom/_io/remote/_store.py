"""Requests to a store, with retries. No library's own error leaves this module, since it may hold a secret."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from itertools import count

from guideloom._io._files import DeniedError, HiddenError
from guideloom._io._url import Url
from guideloom._io.remote._connections import Connection, LoopFuture, T, all_of, process_loop
from guideloom._io.remote._diagnosis import LONGEST_WAIT, backoff, diagnose
from guideloom._io.remote._drivers import FileInfo, FilesystemDriver
from guideloom._io.remote._settings import DEFAULTS, RequestSettings
from guideloom.errors import GuideLoomError, ReadError

_ABSENT = "guideloom-no-such-file"


class RemotePath:
    """One object or folder of a store. Its coroutines must run on the process's loop, through `LoopFuture`."""

    def __init__(self, url: Url, settings: RequestSettings) -> None:
        self.url = url
        self._settings = settings
        self._key = (url.root(), repr(url.options), settings._replace(retries=0))  # Equal keys share a connection.
        self._name: str | None = None
        self._kept: Connection | None = None  # A connection lives as long as somebody holds it.

    @property
    def connection(self) -> Connection:
        self._kept = process_loop().connection(self._key, self.url, self._settings)
        return self._kept

    async def request(
        self, verb: str, attempt: Callable[[FilesystemDriver, str], Awaitable[T]], failure: str = ""
    ) -> T:
        """Call `attempt` with the driver and the object's name, until it works or retrying is hopeless.

        An error begins with `failure` or, by default, with "Could not" and the `verb`.
        """
        connection = self.connection
        driver = None
        waited = 0.0
        async with connection.slots:  # Held while pausing too, which eases the load on a store that is struggling.
            for retry in count():
                try:
                    driver = connection.current or await connection.driver()
                    self._name = self._name or driver.name(self.url)
                    result = await attempt(driver, self._name)
                except GuideLoomError:
                    raise
                except Exception as error:
                    diagnosis = diagnose(error, self.url)
                else:
                    connection.has_answered = True
                    return result
                connection.has_answered |= diagnosis.answered
                if diagnosis.is_final(retry, self._settings.retries, connection.has_answered):
                    break
                waited += diagnosis.wait
                if waited > LONGEST_WAIT:
                    asked = f"asks for a wait of {waited:,.0f} s in all, which is over the limit of {LONGEST_WAIT} s"
                    diagnosis = diagnosis._replace(reason=f"{diagnosis.reason}, and {asked}", remedy="Try again later.")
                    break
                if diagnosis.renew and connection.current is driver:
                    connection.current = None
                await asyncio.sleep(diagnosis.wait + backoff(retry))
        kind = diagnosis.kind or (ReadError if verb in ("read", "list") else OSError)
        tries = f" in {retry + 1} tries" if retry else ""
        failure = failure or f"Could not {verb} {self.url.path}{tries}"
        raise kind(f"{failure}: {diagnosis.reason}. {diagnosis.remedy}")

    def run(self, verb: str, attempt: Callable[[FilesystemDriver, str], Awaitable[T]], failure: str = "") -> T:
        """Make a request from outside the loop, and wait for it."""
        return LoopFuture(lambda: self.request(verb, attempt, failure))()

    async def describes_replies(self) -> bool:
        """Say whether each range comes with the object's size and version."""

        async def attempt(driver: FilesystemDriver, name: str) -> bool:
            return driver.describes_replies

        driver = self.connection.current
        return driver.describes_replies if driver else await self.request("read", attempt)

    async def info(self) -> FileInfo:
        return await self.request("read", lambda driver, name: driver.info(name))

    async def range(self, start: int, size: int, check: Callable[[FileInfo], None]) -> tuple[bytes, FileInfo]:
        return await self.request("read", lambda driver, name: driver.exact_range(name, start, size, check))


class RemoteStore:
    """Blocking requests for whole files, with the options and secrets of the URL `home`. It is picklable."""

    def __init__(self, home: Url, settings: RequestSettings = DEFAULTS) -> None:
        self._home = home
        self._settings = settings

    def remote(self, path: str, *, uploads: bool = False) -> RemotePath:
        return RemotePath(self._home.at(path), self._settings._replace(uploads=uploads))

    def describe(self, path: str) -> tuple[int, str | None]:
        """Return a file's size and its version. The version is None if the store gives none."""
        remote = self.remote(path)
        try:
            info = LoopFuture(remote.info)()
        except DeniedError as error:
            if self._denies_missing_files(remote.url):
                raise HiddenError(*error.args) from None
            raise
        if info.size is None:
            raise ReadError(f"The server does not tell the size of {remote.url.path}. Copy it to another one.")
        return info.size, info.settled_version

    def _denies_missing_files(self, url: Url) -> bool:
        """Say whether a made-up name in the same folder gets a 403 too."""
        absent = self._home.at(url.split()[0].join(_ABSENT))
        try:
            LoopFuture(RemotePath(absent, self._settings._replace(retries=0)).info)()
        except OSError as error:
            return isinstance(error, DeniedError)
        return False

    def names(self, folder: str) -> list[str]:
        return self.remote(folder).run("list", lambda driver, name: driver.names(name))

    def read_many(self, paths: Iterable[str], limit: int) -> list[bytes | None]:
        """Return up to `limit` bytes of each file, or None for one that is missing."""

        async def read(path: str) -> bytes | None:
            with suppress(FileNotFoundError):
                return await self.remote(path).request("read", lambda driver, name: driver.whole(name, limit))
            return None

        return LoopFuture(lambda: all_of(map(read, paths)))()

    def write(self, path: str, data: bytes, *, replace: bool = True) -> None:
        """Write a file. Without `replace`, ask the store to refuse a name that is taken, as a `FileExistsError`."""
        mode = "overwrite" if replace else "create"
        self.remote(path).run("write", lambda driver, name: driver.call("pipe_file", name, data, mode=mode))

    def upload(self, local: str, path: str) -> None:
        remote = self.remote(path, uploads=True)
        remote.run("write", lambda driver, name: driver.call("put_file", local, name))

    def delete(self, path: str) -> None:
        self.remote(path).run("delete", lambda driver, name: driver.call("rm_file", name))
