"""From the Python standard library's sources to a trained model, with a stop and a change of data on the way."""

import json
import subprocess
import sys
import sysconfig
import tempfile
import time
from itertools import islice
from pathlib import Path

import torch
from torch import nn

import guideloom

STEPS, STOP_AT, BATCH, VOCABULARY = 300, 130, 16, 257
LINE = "The shuttle"


class TinyModel(nn.Module):
    """Predicts each byte from the four before it."""

    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, 16)
        self.layers = nn.Sequential(nn.Linear(4 * 16, 128), nn.ReLU(), nn.Linear(128, VOCABULARY))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        contexts = self.embed(nn.functional.pad(tokens, (3, 0)).unfold(1, 4, 1))
        return self.layers(contexts.flatten(2))


def train(recipe: Path, steps: int, *, load: Path | None = None, save: Path | None = None, **options: int) -> list:
    """Train from fresh objects, as a new process would. Return each step's batch and loss."""
    torch.manual_seed(0)
    model = TinyModel()
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    loader = guideloom.StatefulDataLoader(
        guideloom.load_recipe(recipe), local_batch_size=BATCH, device="cpu", **options
    )
    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    if load:
        for name, state in torch.load(load).items():
            parts[name].load_state_dict(state)
    history = []
    with loader:
        for batch in islice(loader, steps):
            loss = nn.functional.cross_entropy(model(batch["input_ids"]).flatten(0, 1), batch["labels"].flatten())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            history.append((batch["input_ids"], loss.item()))
    if save:
        torch.save({name: part.state_dict() for name, part in parts.items()}, save)
    return history


def throughput(shards: Path) -> float:
    options = {"sequence_length": 2048, "local_batch_size": 32, "shuffle": True, "device": "cpu"}
    with guideloom.StatefulDataLoader.from_storage(guideloom.open_storage(shards), **options) as loader:
        tokens, start = 0, time.perf_counter()
        while time.perf_counter() - start < 1:
            tokens += sum(batch["tokens"].numel() for batch in loader)
        return tokens / (time.perf_counter() - start)


def command(*arguments: object) -> None:
    subprocess.run([sys.executable, "-m", "guideloom", *map(str, arguments)], check=True)


def main(folder: Path) -> None:
    shards, checkpoint, library = folder / "shards", folder / "checkpoint.pt", Path(sysconfig.get_path("stdlib"))
    sources = sorted(library.glob("*.py"))
    print(f"1. Building shards from {len(sources)} files in {library}\n", flush=True)
    command("build", *sources, "-o", shards)
    recipe = folder / "recipe.json"
    windows = {"sequence_length": 128, "shift_labels": True}
    plan = {
        "version": 2,
        **windows,
        "num_samples": STEPS * BATCH,
        "sources": {"code": "shards"},
        "weights": {"code": 1},
    }
    recipe.write_text(json.dumps(plan))

    print(f"\n2. Training for {STEPS} steps without a break")
    unbroken = train(recipe, STEPS)
    for step in range(0, STEPS, 50):
        print(f"   step {step:3}: loss {unbroken[step][1]:.3f}")
    if not unbroken[-1][1] < 0.7 * unbroken[0][1]:
        sys.exit("The loss did not fall.")

    print(f"\n3. Training again, stopping at step {STOP_AT}, and resuming from the checkpoint with two workers")
    resumed = train(recipe, STOP_AT, save=checkpoint)
    resumed += train(recipe, STEPS - STOP_AT, load=checkpoint, num_workers=2, prefetch=8)
    same = sum(torch.equal(one[0], other[0]) for one, other in zip(unbroken, resumed, strict=True))
    print(f"   {same} of {STEPS} batches match the unbroken run")
    print(f"   last loss: {resumed[-1][1]:.6f} resumed, {unbroken[-1][1]:.6f} unbroken")
    if same != STEPS:
        sys.exit("The resumed run saw other batches.")

    print(f"\n4. Resuming once more, with a new source from step {STOP_AT} on\n", flush=True)
    guideloom.corpus.build(
        (f"{LINE} flew." if n == 7 else f"Row {n} of the pattern." for n in range(1200)), folder / "notes"
    )
    plan["amendments"] = [{"at": STOP_AT * BATCH, "add": {"notes": "notes"}, "weights": {"code": 9, "notes": 1}}]
    recipe.write_text(json.dumps(plan))
    changed = train(recipe, STEPS - STOP_AT, load=checkpoint)
    command("inspect", recipe)

    print(f"\n5. Which step saw {LINE!r}?\n", flush=True)
    command("find", recipe, LINE, "--batch-size", BATCH)
    texts = ["".join(map(chr, tokens.flatten().tolist())) for tokens, _ in changed]
    print(f"   The training loop had it at steps {[STOP_AT + at for at, text in enumerate(texts) if LINE in text]}")

    print(f"\n6. The loader alone gives {throughput(shards) / 1e6:,.0f} million tokens/s (shuffled 32 x 2048, int64)")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="guideloom-demo-") as temporary:
        main(Path(temporary))
