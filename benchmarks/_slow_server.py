"""Serves a folder on loopback, to HTTP and S3 clients alike, and answers each request 30 ms late.

It is as little as will do, so that the client is what gets measured. /counts gives the requests for rows and
checksums, and their bytes, since it was last asked.
"""

import asyncio
import json
import re
import sys
from pathlib import Path

DELAY = 0.030
counts = [0, 0]


async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    try:
        while True:
            await answer((await reader.readuntil(b"\r\n\r\n")).decode(), writer)
    except (asyncio.IncompleteReadError, ConnectionError, RuntimeError):
        writer.close()


async def answer(request: str, writer: asyncio.StreamWriter) -> None:
    method, target = request.split()[:2]
    path = Path(sys.argv[1], target.partition("?")[0].lstrip("/"))
    await asyncio.sleep(DELAY)
    if not path.is_file():
        status, body = "404 Not Found", ""
        if target == "/counts":
            status, body, counts[:] = "200 OK", json.dumps(counts), [0, 0]
        writer.write(f"HTTP/1.1 {status}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
        return
    total = path.stat().st_size
    status, start, size = "200 OK", 0, total
    if asked := re.search(r"range: bytes=(\d+)-(\d+)", request.lower()):
        start, size = int(asked[1]), min(int(asked[2]) + 1, total) - int(asked[1])
        status = f"206 Partial Content\r\nContent-Range: bytes {start}-{start + size - 1}/{total}"
    writer.write(f"HTTP/1.1 {status}\r\nContent-Length: {size}\r\n\r\n".encode())
    if method == "GET":
        if path.suffix in (".rows", ".checksums"):
            counts[:] = counts[0] + 1, counts[1] + size
        with path.open("rb") as file:
            if size > 2**17:
                await asyncio.get_running_loop().sendfile(writer.transport, file, start, size)
            else:
                file.seek(start)
                writer.write(file.read(size))


async def main() -> None:
    server = await asyncio.start_server(serve, "127.0.0.1", 0, backlog=1024)
    print(server.sockets[0].getsockname()[1], flush=True)
    await server.serve_forever()


asyncio.run(main())
