"""Byte ranges of files, and the plans that read them. The backends are in `local` and `remote`."""

from guideloom._io._backend import Backend, describe_file, open_files, scan_file
from guideloom._io._buffers import Buffer, Buffers, JoinedBuffers
from guideloom._io._checksums import TRIES, UNCHECKED, Checksums, checked
from guideloom._io._coalescing import coalesced, jointly
from guideloom._io._files import REPAIR, DeniedError, Files, HiddenError, Plan, Ranges, repair_for
from guideloom._io._plan import ReadAhead, both, ready, run, run_async, together
from guideloom._io._url import Url, is_url, without_secrets
from guideloom._io._versions import VersionedPaths, version_in
