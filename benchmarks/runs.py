"""A mix after 100 amendments, restoring it, and `find` against `verify`. Documents have 500 tokens on average."""

import json
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
from _harness import in_memory, interleaved, scratch, seconds, table, target
from build import documents
from selecting import TOKENIZER, write

import guideloom as gl

NAMES = [f"source-{number}" for number in range(10)]


def masked(path: Path) -> gl.View:
    return gl.CausalLMDataset(gl.open_storage(path), 2048, shift_labels=True, document_masking=True)


def amended(root: Path, mix: gl.MixedDataset, kinds: list[str], last: int) -> gl.MixedDataset:
    """Make 100 amendments of these kinds in turn, up to a position."""
    rng = np.random.default_rng(0)
    for number in range(100):
        name, kind = NAMES[rng.integers(10)], kinds[number % len(kinds)]
        changes = {
            "weights": dict(zip(NAMES, rng.integers(1, 9, 10).tolist(), strict=True)),
            "skip": 64,
            "append": {name: masked(root / "more")},
            "exclude": {name: gl.open_storage(root / name).take(rng.integers(40_000, size=10))},
        }
        mix = mix.amend(last * (number + 1) // 100, **{kind: changes[kind]}, allow_repeats=kind == "append")
    return mix


def loader_at(mix: gl.MixedDataset, position: int) -> gl.BatchLoader:
    loader = gl.BatchLoader(mix, local_batch_size=32)
    loader.load_state_dict(loader.state_dict() | {"observation_offset": position})
    return loader


def rate(mix: gl.MixedDataset) -> float:
    with loader_at(mix, 32_000) as loader:
        batches = iter(loader)
        sum(1 for _ in islice(batches, 4000))
        return 32 * 20_000 / seconds(lambda: sum(1 for _ in islice(batches, 20_000)))


def amendments(root: Path) -> None:
    for name in NAMES:
        write(root / name, 1, 40_000, 500)
    write(root / "more", 1, 4000, 500)
    mix = gl.MixedDataset({name: masked(root / name) for name in NAMES}, dict.fromkeys(NAMES, 1), num_samples=10**11)
    kinds = ["weights", "skip", "append", "exclude"]
    mixes = {"none": mix} | {
        ", ".join(some): amended(root, mix, some, 32_000) for some in (kinds[:2], kinds[:3], kinds)
    }
    with in_memory(root):
        rates = interleaved({name: partial(rate, each) for name, each in mixes.items()})
    table("Masked batches of 32 x 2048 from ten sources, after 100 amendments of", rates, "samples/s")
    for name in list(rates)[1:]:
        target(name, rates[name] / rates["none"], at_least=0.8)

    def restore(mix: gl.MixedDataset, position: int) -> None:
        with loader_at(mix, position) as loader:
            next(iter(loader))

    jobs = {f"at {at:.0e}": partial(restore, amended(root, mix, kinds, at), at) for at in (10**6, 10**10)}
    table(
        "Opening, restoring and one batch",
        interleaved({name: partial(seconds, job) for name, job in jobs.items()}),
        "s",
    )


def finding(root: Path, copies: int) -> None:
    """The text is one line of Python's library, which the data holds many copies of."""
    gl.corpus.build(islice(documents(), 5000), root / "once", tokenizer=TOKENIZER)
    gl.merge([root / "once"] * copies, root / "data")
    recipe = {"sequence_length": 2048, "num_samples": 10**6, "sources": {"a": "data"}, "weights": {"a": 1}}
    (root / "run.json").write_text(json.dumps({"version": 2, "shift_labels": True, **recipe}))

    def search(text: str) -> None:
        assert gl.load_recipe(root / "run.json").find(text, limit=20, times=100, progress=False)  # As the command does.

    texts = ["The module contains the following public classes", "    raise ValueError('nargs for"]
    jobs = {"verify": partial(gl.verify, root / "data", progress=False)} | {
        repr(text): partial(search, text) for text in texts
    }
    with in_memory(root / "once"):
        times = interleaved({name: partial(seconds, job) for name, job in jobs.items()}, 3)
    table(f"{gl.open_storage(root / 'data').column('length').sum():,} tokens", times, "s")
    for name in list(times)[1:]:
        target("find, against verify's speed", times["verify"] / times[name], at_least=0.5)


if __name__ == "__main__":
    for part in (amendments, partial(finding, copies=120), partial(finding, copies=1200)):
        with scratch() as root:
            part(root)
