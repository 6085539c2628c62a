"""How large the job is."""

import os
import sys

from guideloom.engine._ranks import other_launcher


def count_processes() -> int:
    """Count this job's processes, whatever started them."""
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        return int(distributed.get_world_size())
    launcher = other_launcher()
    size = os.environ.get("WORLD_SIZE") or (os.environ[launcher[2]] if launcher else "")
    return int(size) if size.isdecimal() else 1
