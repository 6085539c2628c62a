"""Byte ranges of files, and the plans that read them. The backends are in `local` and `remote`.

Start reading at `_plan`. A plan yields requests (`Ranges`), `Files` serve them, and the plan gets replies (`Buffers`).

| Module | Its job |
|---|---|
| `_plan` | Running plans: blocking, awaiting, side by side or ahead of their turn |
| `_files` | `Files`, the open files of one reader, and `Ranges` |
| `_buffers` | `Buffers`, which copy and check nothing until they are used |
| `_backend` | Backends, which open `Files`: the public protocol, and the base of the built-in ones |
| `_checksums` | Checking each block that is read |
| `_coalescing` | Merging nearby ranges into fewer reads |
| `_versions` | Noticing that a file was replaced |
| `_url` | URLs, with their secrets kept apart |
"""

from guideloom._io._backend import Backend, describe_file, open_files, scan_file
from guideloom._io._buffers import Buffer, Buffers, JoinedBuffers
from guideloom._io._checksums import TRIES, UNCHECKED, Checksums, checked
from guideloom._io._coalescing import coalesced, jointly
from guideloom._io._files import REPAIR, DeniedError, Files, HiddenError, Plan, Ranges, repair_for
from guideloom._io._plan import ReadAhead, both, ready, run, run_async, together
from guideloom._io._url import Url, is_url, without_secrets
from guideloom._io._versions import VersionedPaths, version_in
