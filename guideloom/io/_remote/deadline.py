"""The time-out of a request. A limit on silence alone would let a server that drips bytes hold a reader for ever."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

LEAST_PROGRESS = 32 * 1024  # The bytes that must come in each period of `timeout` seconds.


@asynccontextmanager
async def deadline(timeout: float, size: int = 0) -> AsyncIterator[asyncio.Timeout]:
    """Limit a step that brings `size` bytes, and whose progress cannot be seen."""
    try:
        async with asyncio.timeout(timeout * (1 + size / LEAST_PROGRESS)) as limit:
            yield limit
    except TimeoutError:
        if not limit.expired():
            raise
        raise TimeoutError(f"less than {LEAST_PROGRESS // 1024} KiB came in {timeout:g} s") from None


async def receive(stream: Any, limit: int, timeout: float) -> bytes:
    """Read a reply's body to its end, or up to `limit` bytes."""
    chunks: list[bytes] = []
    received = at_last_extension = 0
    async with deadline(timeout) as time_limit:
        while received < limit and (chunk := await stream.read(min(2**20, limit - received))):
            chunks.append(chunk)
            received += len(chunk)
            if received - at_last_extension >= LEAST_PROGRESS:
                at_last_extension = received
                time_limit.reschedule(asyncio.get_running_loop().time() + timeout)
    return b"".join(chunks)
