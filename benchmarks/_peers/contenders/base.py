"""What the benchmark asks of a loader."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from _peers.data import Shard
from _peers.workloads import Workload

Setting = dict[str, Any]
WORKERS: tuple[Setting, ...] = ({"num_workers": 0}, {"num_workers": 2}, {"num_workers": 8})


class Contender:
    name: str
    kinds: tuple[str, ...] = ("masked", "packed", "mix", "windows", "documents")
    settings: tuple[Setting, ...] = ({},)  # Each is tried, and the best is measured. The first starts quickest.
    is_peer = True
    is_global = True  # Whether any sample can follow any other.
    resumes = True  # Whether it can start at 90% without having run that far.

    def writer(self, setting: Setting) -> "Contender":
        """Return the contender whose files this one reads."""
        return self

    def layout(self, work: Workload) -> str:
        """Name the files for a workload. Workloads with the same name share them."""
        return f"{work.dtype}-{work.kind}-{work.width}"

    def write(self, folder: Path, work: Workload, shards: list[Shard]) -> None:
        """Store one source."""
        raise NotImplementedError

    def batches(self, folders: list[Path], work: Workload, setting: Setting, resume: bool) -> Iterator[Any]:
        """Open the sources and yield without end. `resume` starts at 90% of an epoch."""
        raise NotImplementedError
