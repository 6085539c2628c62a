"""Trains in the folder that test_trl.py has prepared. Given a checkpoint's step, it only goes on from there."""

import gc
import sys

import common  # noqa: F401 (It makes the process group.)
import torch
import torch.distributed as dist
import transformers
import trl

import guideloom as gl
from guideloom.pytorch import resumable

RECORDS, FIRST = 19, 1  # Each record begins with a token of its own, from this one on.
WORLD = dist.get_world_size()
resumable(trl.SFTTrainer)  # This imports the trainers,
gc.freeze()  # whose objects the collection before each run then skips.


def train(name, resume=None):
    """Return the records that reached the model, over all ranks, and its final weights."""
    model, seen = transformers.AutoModelForCausalLM.from_pretrained("model"), []

    def note(module, args, inputs):
        ids, rows = inputs["input_ids"], (inputs["labels"] != -100).any(1)
        ids = ids[: len(ids) // 2][rows[: len(ids) // 2]] if name == "pairs" else ids[rows]
        seen.append(ids[(ids >= FIRST) & (ids < FIRST + RECORDS)].tolist())

    model.register_forward_pre_hook(note, with_kwargs=True)
    view = {
        "packed": gl.PackedDataset(gl.open_storage("sft"), 18, shift_labels=False),
        "padded": gl.PaddedDataset(gl.open_storage("sft"), 18, shift_labels=False),
        "pairs": gl.PreferenceDataset(gl.open_storage("pairs"), 18),
    }[name]
    trainer, config = (trl.DPOTrainer, trl.DPOConfig) if name == "pairs" else (trl.SFTTrainer, trl.SFTConfig)
    args = config(
        name,
        per_device_train_batch_size=(4 if name == "pairs" else 6) // WORLD,
        num_train_epochs=2,
        learning_rate=0.01,
        save_strategy="no" if resume else "steps",
        save_steps=1,
        train_sampling_strategy="group_by_length" if name == "padded" else "random",
        use_cpu=True,
        bf16=False,
        disable_tqdm=True,
    )
    resumable(trainer)(model=model, args=args, train_dataset=view).train(resume and f"{name}/checkpoint-{resume}")
    everyone = [None] * WORLD
    dist.all_gather_object(everyone, seen)
    steps = [sorted(record for share in step for record in share) for step in zip(*everyone, strict=True)]
    return steps, torch.cat([weight.detach().flatten() for weight in model.parameters()])


for name in "packed", "padded", "pairs":
    if sys.argv[1:]:
        (expected, weights), (steps, resumed) = torch.load(f"{name}.pt"), train(name, int(sys.argv[1]))
        assert steps == expected[int(sys.argv[1]) :]
        assert torch.allclose(resumed, weights, atol=1e-3)
        continue
    steps, weights = train(name)
    half = len(steps) // 2
    for epoch in steps[:half], steps[half:]:
        assert sorted(record for step in epoch for record in step) == list(range(FIRST, FIRST + RECORDS))
    assert half > 1 and weights.isfinite().all()
    for step in 1, half + 1:
        rest, resumed = train(name, step)
        assert rest == steps[step:] and torch.equal(resumed, weights)
    if not dist.get_rank():
        torch.save((steps, weights), f"{name}.pt")
