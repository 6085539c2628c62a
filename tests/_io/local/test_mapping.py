"""What a scan of a mapped file asks of the kernel."""

import mmap
from pathlib import Path

import pytest

from guideloom._io.local._libc import MappedFile


@pytest.mark.skipif(not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="needs Linux's huge pages")
@pytest.mark.parametrize(("page_size", "has_huge_pages"), [(4096, True), (65536, False)])
def test_a_scan_asks_for_huge_pages_only_where_they_are_small(tmp_path, monkeypatch, page_size, has_huge_pages):
    monkeypatch.setattr(mmap, "PAGESIZE", page_size)
    (path := tmp_path / "rows").write_bytes(bytes(8192))
    with path.open("rb") as file:
        mapping = MappedFile(file.fileno(), 8192)
    mapping.expect(scan=True)
    flags = Path("/proc/self/smaps").read_text().partition(str(path))[2].partition("VmFlags:")[2].splitlines()[0]
    assert ("hg" in flags.split(), "rr" in flags.split()) == (has_huge_pages, False)
