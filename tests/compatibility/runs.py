"""The runs whose checkpoints are frozen, each a loader over the frozen data in a folder. Add runs, but change none."""

import json
import os
from itertools import chain, islice, repeat

import numpy as np
from compatibility import runs_0_2

import guideloom as gl
from guideloom import data as ops

NAMES = ("web", "code", "chat")


def storages(folder):
    return [gl.open_storage(folder / name) for name in NAMES]


def windows(storage):
    return gl.CausalLMDataset(storage, 6, shift_labels=True, document_masking=True)


def mix(folder, weights=None):
    web, code, chat = storages(folder)
    sources = {
        "web": windows(web),
        "code": windows(code),
        "chat": gl.PackedDataset(chat, 6, shift_labels=True, overflow="drop"),
    }
    return gl.MixedDataset(sources, weights or {"web": 0.5, "code": 0.3, "chat": 0.2}, num_samples=23, seed=3)


def mix_of_mixes(folder):
    sources = {"inner": mix(folder), "more": windows(gl.open_storage(folder / "web"))}
    return gl.MixedDataset(sources, {"inner": 2, "more": 1}, num_samples=20, seed=4)


def views(folder):
    web, code, chat = storages(folder)
    return {
        "stream": gl.StreamDataset(web, 7),
        "stream with spans": gl.StreamDataset(gl.open_storage(folder / "spans"), 2),
        "stream records": gl.DocumentDataset(web),
        "documents": gl.DocumentDataset(gl.open_storage(folder / "notes")),
        "raw token file": gl.CausalLMDataset(gl.open_storage(folder / "raw.bin", dtype="uint16"), 5, shift_labels=True),
        "next tokens": gl.CausalLMDataset(web, 6, shift_labels=True),
        "unshifted next tokens": gl.CausalLMDataset(web, 6, shift_labels=False, document_masking=True),
        "next tokens with a loss mask": windows(chat),
        "packs": gl.PackedDataset(web, 8, shift_labels=True, pad_id=1),
        "truncated packs": gl.PackedDataset(web, 7, shift_labels=False, overflow="truncate"),
        "packs with a loss mask": gl.PackedDataset(chat, 12, shift_labels=True),
        "mix": mix(folder),
        "staged mix": mix(folder, [(0, {"web": 3, "code": 1}), (11, {"code": 1, "chat": 1})]),
        "mix of mixes": mix_of_mixes(folder),
        "subset by range": gl.Subset(windows(web), range(2, 30, 2)),
        "subset by slice": gl.Subset(mix(folder), slice(None, None, -1)),
        "subset by list": gl.Subset(windows(web), [5, 1, -1, 8, 8, 2, 20, 3, 0, 7, 9]),
        "concatenation": gl.ConcatDataset([windows(code), windows(web)]),
        "training part": gl.train_validation_split(windows(web), 0.3, seed=2, by="sample")[0],
        "validation part": gl.train_validation_split(windows(web), 12, shuffle=False, by="sample")[1],
        "list": [{"x": np.array([n, n * n])} for n in range(17)],
        "part of a list": gl.train_validation_split(list(range(30)), 5, seed=1)[0],
    }


def batch_loaders(folder):
    def loader(view, **options):
        return lambda: gl.BatchLoader(view, **{"local_batch_size": 3, "shuffle": True, "shuffle_seed": 9, **options})

    web = windows(gl.open_storage(folder / "web"))
    return {
        **{f"BatchLoader, {name}": loader(view) for name, view in views(folder).items()},
        "BatchLoader, in order": loader(web, shuffle=False, drop_last=False),
        "BatchLoader, by blocks": loader(web, shuffle=gl.BlockShuffle(4, 2)),
        "BatchLoader, on a second rank": loader(web, rank=1, world_size=3, drop_last=False),
        "BatchLoader, with a drawn seed": loader(web, shuffle_seed=None),
    }


def text_pipelines(folder):
    rows = [{"text": f"Row {n}", "stars": n % 5} for n in range(20)]

    class Stream:
        def __iter__(self):
            return iter(rows)

    def pipeline(source, **options):
        return lambda: gl.DataPipeline(source, "bytes", batch_size=3, max_length=8, seed=5, **options)

    return {
        "DataPipeline, list": pipeline(rows, label_column="stars"),
        "DataPipeline, shuffled list": pipeline(rows, shuffle_buffer=6),
        "DataPipeline, shuffled stream": pipeline(Stream(), shuffle_buffer=6, mode="embed"),
        "DataPipeline, storage": pipeline(gl.open_storage(folder / "web"), shuffle_buffer=4),
        "DataPipeline, mix": pipeline(mix(folder)),
    }


def record_loaders(folder):
    def loader(source, *operations, **options):
        options = {"batch_size": 3, "shuffle": True, "seed": 6, "num_epochs": 9, **options}
        return lambda: ops.DataLoader(source, operations=operations, **options)

    numbers, web = list(range(20)), gl.open_storage(folder / "web")
    noise = ops.RandomMap(lambda number, rng: number + 100 * int(rng.integers(100)))
    return {
        "DataLoader, maps": loader(numbers, ops.Map(abs), noise, ops.IndexMap(lambda index, n: [index, n])),
        "DataLoader, on a second shard": loader(numbers, noise, shard_index=1, shard_count=2),
        "DataLoader, filtered": loader(numbers, ops.Filter(lambda n: n % 3), shuffle=False),
        "DataLoader, expanded": loader(numbers, ops.FlatMap(lambda n: [n] * (n % 5), max_fan_out=4), noise),
        "DataLoader, mapped in groups": loader(numbers, ops.BatchMap(lambda group: [sum(group)] * len(group), 5)),
        "DataLoader, packed": loader(web, ops.Pack(5, keys="tokens", position_key="position")),
        "DataLoader, mix": loader(mix(folder)),
        "DataLoader, sampler": loader(numbers, sampler=[7 * n % 20 for n in range(90)]),
    }


def torch_loaders(folder):
    def configured(given=None, **settings):
        config = {"block_size": 6, "micro_batch_size": 3, "shuffle": True, "seed": 8, **settings}
        return lambda: gl.build_dataloader(gl.DataConfig(**config), dataset=given)

    class Stream:
        def __iter__(self):
            return ({"input_ids": [n, n + 1]} for n in range(20))

    return {
        "torch: StatefulDataLoader": lambda: gl.StatefulDataLoader(mix(folder), local_batch_size=3, device="cpu"),
        "torch: config, shards": configured(shards=folder / "web"),
        "torch: config, mix": configured(shards={folder / "web": 3, folder / "code": 1}),
        "torch: config, text": configured(text_path=folder / "story.txt"),
        "torch: config, synthetic": configured(num_tokens=20),
        "torch: config, stream": configured(Stream()),
        "torch: config, saved dataset": configured(dataset=folder / "synthetic.pt", trust_dataset=True),
    }


def runs(folder):
    """Return the function that makes each run's loader, by the run's name."""
    first = batch_loaders(folder) | text_pipelines(folder) | record_loaders(folder) | torch_loaders(folder)
    return first | runs_0_2.runs(folder)


class Run:
    """Any loader, read on through its epochs, with its state as JSON values."""

    def __init__(self, loader, state=None):
        if isinstance(loader, ops.DataLoader):
            self._batches = iter(loader)
            self.state = lambda: json.loads(self._batches.get_state())
            if state:
                self._batches.set_state(json.dumps(state))
        else:
            self._batches = chain.from_iterable(repeat(loader))
            self.state = loader.state_dict
            if state:
                loader.load_state_dict(state)

    def take(self, count):
        return json.loads(json.dumps(list(islice(self._batches, count)), default=lambda array: array.tolist()))


def train(folder, output, resume=None):
    """Train a tiny model for six steps under our Trainer, and return the inputs that reached it."""
    from transformers import LlamaConfig, LlamaForCausalLM, TrainingArguments

    from guideloom.pytorch import Trainer

    shape = {"hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1}
    model, seen = LlamaForCausalLM(LlamaConfig(vocab_size=300, **shape)), []
    model.register_forward_pre_hook(lambda _, args, inputs: seen.append(inputs["input_ids"].tolist()), with_kwargs=True)
    steps = {"max_steps": 6, "save_steps": 2, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    arguments = TrainingArguments(output, use_cpu=True, disable_tqdm=True, save_only_model=True, **steps)
    view = gl.PackedDataset(gl.open_storage(folder / "web"), 12, shift_labels=False)
    Trainer(model, arguments, train_dataset=view).train(resume)
    return seen


def build(**options):
    """Build seven shards from corpus/ into built/, both in the working directory."""
    for name in os.listdir("corpus"):
        os.utime(f"corpus/{name}", (1_700_000_000, 1_700_000_000))  # A build knows a file by its size and time.
    return gl.corpus.build("corpus", "built", validation=0.2, shard_bytes=200, workers=1, **options)


def tokenizers_in(folder):
    """Return each kind of tokenizer that a text file takes. The one that is a file is written to the folder."""
    import tiktoken
    import tokenizers

    words = ["[UNK]", "[CLS]", "[SEP]", "The", "the", "shuttle", "warp", "weft", ",", "."]
    by_word = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: id for id, word in enumerate(words)}, "[UNK]"))
    by_word.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    by_word.post_processor = tokenizers.processors.BertProcessing(("[SEP]", 2), ("[CLS]", 1))
    file = str(folder / "tokenizer.json")
    by_word.save(file)
    ranks = {bytes([byte]): byte for byte in range(256)} | {b"th": 256, b"the": 257}
    encoding = tiktoken.Encoding("tiny", pat_str=r"\S+|\s", mergeable_ranks=ranks, special_tokens={"<end>": 258})
    characters = gl.config.CharTokenizer(200)
    return {"characters": characters, "bytes": "bytes", "file": file, "tokenizers": by_word, "tiktoken": encoding}
