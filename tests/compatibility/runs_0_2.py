"""The runs that release 0.2.0 added, over data that earlier releases' folders lack. Change none of them."""

import ml_dtypes
import numpy as np

import guideloom as gl

RECIPE = {
    "sequence_length": 6,
    "document_masking": True,
    "num_samples": 60,
    "seed": 2,
    "sources": {"web": {"path": "chosen"}, "chat": {"path": "chat", "view": "packed", "overflow": "drop"}},
    "weights": {"web": 2, "chat": 1},
    "amendments": [
        {"at": 3, "add": {"code": "code"}, "weights": {"web": 1, "chat": 1, "code": 1}},
        {"at": 21, "append": {"web": "crawl"}, "exclude": {"chat": [1, 5]}, "skip": 2},
    ],
}


def media(number):
    yield {"data": bytes(range(number)), "name": f"item {number}", "label": number % 3}


def write(**options):
    """Write four shards into written/, in the working directory."""
    options = {"function": media, "name": "media", "shard_inputs": 3, "workers": 1, **options}
    return gl.corpus.write(range(12), "written", **options)


def weighted_records(rng):
    tokens = [rng.integers(2, 256, length) for length in rng.integers(2, 12, 40)]
    return [{"tokens": each, "weight": (each / 7).astype(ml_dtypes.bfloat16)} for each in tokens]


def noisy(sample, rng):
    return {**sample, "noise": rng.integers(1000)}


def plain(record):
    return {"sum": sum(record["data"]), "name": record["name"], "label": record["label"]}


def runs(folder):
    def stored(name):
        return gl.open_storage(folder / name)

    def windows(name, length=6):
        return gl.CausalLMDataset(stored(name), length, shift_labels=True, document_masking=True)

    def mix(length=6, **options):
        sources = {"web": windows("web", length), "code": windows("code", length)}
        return gl.MixedDataset(sources, {"web": 2, "code": 1}, num_samples=39, seed=5, **options)

    def amended(mix):
        mix = mix.amend(3, weights={"web": 1, "code": 1}).amend(9, append={"web": windows("crawl")}, skip=2)
        mix = mix.amend(18, exclude={"code": range(0, 40, 3)}, num_samples=45)
        return mix.amend(27, add={"more": windows("math")}, weights={"web": 1, "code": 0, "more": 2})

    views = {
        "selection": lambda: gl.CausalLMDataset(stored("web").take([9, 3, 3, 30, 12, 7, 0, 21]), 3, shift_labels=True),
        "saved selection": lambda: windows("chosen"),
        "random map": lambda: windows("web").random_map(noisy, seed=4, name="noise"),
        "random map in a mix": lambda: gl.MixedDataset(
            {"web": windows("web").random_map(noisy)}, {"web": 1}, num_samples=20
        ),
        "sequence": lambda: gl.SequenceDataset(np.arange(17), name="numbers"),
        "amended mix": lambda: amended(mix()),
        "mix by blocks": lambda: mix(shuffle=gl.BlockShuffle(2, 4)),
        "amended mix by blocks": lambda: amended(mix(shuffle=gl.BlockShuffle(2, 4))),
        "mix with other lengths": lambda: (
            mix(4, max_sequence_length=8).amend(9, sequence_length=8).amend(21, sequence_length=2)
        ),
        "recipe": lambda: gl.load_recipe(folder / "recipe.json"),
        "saved recipe": lambda: gl.load_recipe(folder / "saved.json"),
        "padded": lambda: gl.PaddedDataset(stored("chat"), 9, shift_labels=True, overflow="drop", pad_id=1),
        "fields": lambda: gl.PackedDataset(stored("weighted"), 12, shift_labels=True, fields={"weight": "label"}),
        "pairs": lambda: gl.PreferenceDataset(stored("pairs"), 20),
        "written records": lambda: gl.DocumentDataset(stored("written")).map(plain),
    }

    def loader(view, shuffle=True):
        return lambda: gl.BatchLoader(view(), local_batch_size=3, shuffle=shuffle, shuffle_seed=9)

    loaders = {f"BatchLoader, {name}": loader(view) for name, view in views.items()}
    return loaders | {"BatchLoader, grouped by length": loader(views["padded"], gl.LengthGrouped())}
