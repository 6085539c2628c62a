"""The backends for local files."""

from guideloom._io.local._local import Descriptor, LocalBackend, descriptor_budget
from guideloom._io.local._mmap import MmapIO
from guideloom._io.local._positional import PosixPreadIO, SeekIO
