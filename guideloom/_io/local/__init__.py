"""The backends for local files: `MmapIO` in `_mmap`, which is the default, and two others in `_positional`."""

from guideloom._io.local._local_files import Descriptor, LocalBackend, descriptor_budget
from guideloom._io.local._mmap import MmapIO
from guideloom._io.local._positional import PosixPreadIO, SeekIO
