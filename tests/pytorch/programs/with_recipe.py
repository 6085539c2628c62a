"""Takes three steps of a recipe's run under torchrun, from any saved state, and stores what each rank saw."""

import json
import os
import sys
from itertools import islice
from pathlib import Path

import torch.distributed as dist

import guideloom as gl

folder, world_size = Path(sys.argv[1]), int(os.environ["WORLD_SIZE"])
dist.init_process_group("gloo", os.environ["INIT_METHOD"], rank=int(os.environ["RANK"]), world_size=world_size)
with gl.StatefulDataLoader(
    gl.load_recipe(folder / "run.json"), local_batch_size=2, with_ids=True, device="cpu"
) as loader:
    if (folder / "state.json").exists():
        loader.load_state_dict(json.loads((folder / "state.json").read_text()))
    seen = [
        pair
        for batch in islice(loader, 3)
        for pair in zip(batch["sample_id"].tolist(), batch["input_ids"].tolist(), strict=True)
    ]
    (folder / f"seen-{world_size}-{dist.get_rank()}.json").write_text(json.dumps(seen))
    dist.barrier()
    if not dist.get_rank():
        (folder / "state.json").write_text(json.dumps(loader.state_dict()))
dist.destroy_process_group()
