"""From the Python standard library's sources to a trained model, with a stop and a resume on the way."""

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

STEPS, STOP_AT, VOCABULARY = 300, 130, 257


class TinyModel(nn.Module):
    """Predicts each byte from the four before it."""

    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, 16)
        self.layers = nn.Sequential(nn.Linear(4 * 16, 128), nn.ReLU(), nn.Linear(128, VOCABULARY))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        contexts = self.embed(nn.functional.pad(tokens, (3, 0)).unfold(1, 4, 1))
        return self.layers(contexts.flatten(2))


def train(shards: Path, steps: int, *, load: Path | None = None, save: Path | None = None, **options: int) -> list:
    """Train from fresh objects, as a new process would. Return each step's batch and loss."""
    torch.manual_seed(0)
    model = TinyModel()
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    dataset = guideloom.CausalLMDataset(guideloom.open_storage(shards), sequence_length=128)
    loader = guideloom.StatefulDataLoader(dataset, local_batch_size=16, shuffle=True, device="cpu", **options)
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


def main(folder: Path) -> None:
    shards, checkpoint, library = folder / "shards", folder / "checkpoint.pt", Path(sysconfig.get_path("stdlib"))
    sources = sorted(library.glob("*.py"))
    print(f"1. Building shards from {len(sources)} files in {library}\n", flush=True)
    subprocess.run([sys.executable, "-m", "guideloom", "build", *sources, "-o", shards], check=True)

    print(f"\n2. Training for {STEPS} steps without a break")
    unbroken = train(shards, STEPS)
    for step in range(0, STEPS, 50):
        print(f"   step {step:3}: loss {unbroken[step][1]:.3f}")
    if not unbroken[-1][1] < 0.7 * unbroken[0][1]:
        sys.exit("The loss did not fall.")

    print(f"\n3. Training again, stopping at step {STOP_AT}, and resuming from the checkpoint with two workers")
    resumed = train(shards, STOP_AT, save=checkpoint)
    resumed += train(shards, STEPS - STOP_AT, load=checkpoint, num_workers=2, prefetch=8)
    same = sum(torch.equal(one[0], other[0]) for one, other in zip(unbroken, resumed, strict=True))
    print(f"   {same} of {STEPS} batches match the unbroken run")
    print(f"   last loss: {resumed[-1][1]:.6f} resumed, {unbroken[-1][1]:.6f} unbroken")
    if same != STEPS:
        sys.exit("The resumed run saw other batches.")

    print(f"\n4. The loader alone gives {throughput(shards) / 1e6:,.0f} million tokens/s (shuffled 32 x 2048, int64)")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="guideloom-demo-") as temporary:
        main(Path(temporary))
