"""Trains a ResNet from JPEGs for three epochs, in steps of 12 images, from its last checkpoint if there is one.

The arguments are the data, a folder for the run and, optionally, the number of steps after which rank 0 is killed.
"""

import hashlib
import io
import json
import os
import signal
import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from transformers import ResNetConfig, ResNetForImageClassification

import guideloom as gl


def augment(record, rng):
    image = Image.open(io.BytesIO(record["jpg"]))
    left, top = rng.integers(image.width - 32), rng.integers(image.height - 32)
    pixels = np.asarray(image.crop((left, top, left + 32, top + 32)), np.float32) / 255
    pixels = (pixels[:, ::-1] if rng.random() < 0.5 else pixels) * rng.uniform(0.8, 1.2)
    return {"pixel_values": pixels.transpose(2, 0, 1), "labels": record["label"]}


data, run, killed_after = sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]) if sys.argv[3:] else None
rank, processes = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
torch.distributed.init_process_group("gloo", os.environ["INIT_METHOD"], rank=rank, world_size=processes)
torch.manual_seed(0)
config = ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], layer_type="basic", num_labels=3)
model = torch.nn.parallel.DistributedDataParallel(ResNetForImageClassification(config))
optimizer = torch.optim.Adam(model.parameters(), 0.03)
view = gl.DocumentDataset(gl.open_storage(data)).random_map(augment, seed=1)
loader = gl.StatefulDataLoader(view, local_batch_size=12 // processes, shuffle=True, num_workers=2, device="cpu")

parts, step = {"model": model, "optimizer": optimizer, "loader": loader}, 0
if (run / "checkpoint").exists():
    saved = torch.load(run / "checkpoint")
    step = saved.pop("step")
    for name, state in saved.items():
        parts[name].load_state_dict(state)

while loader.epoch < 3:
    for batch in loader:
        loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        hashes = [hashlib.sha256(pixels.numpy().tobytes()).hexdigest() for pixels in batch["pixel_values"]]
        with (run / f"log-{processes}-{rank}").open("a") as log:
            print(json.dumps([step, loss.item(), list(zip(loader.last_sample_ids, hashes, strict=True))]), file=log)
        step += 1
        torch.distributed.barrier()
        if rank == 0 and step == killed_after:
            os.kill(os.getpid(), signal.SIGKILL)
        if rank == 0 and step % 2 == 0:
            torch.save({"step": step} | {name: part.state_dict() for name, part in parts.items()}, run / "checkpoint")
torch.distributed.destroy_process_group()
