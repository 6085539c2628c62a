"""Numbered documents and views, for the tests of views, loaders and trainers."""

import numpy as np
from support import token_storage

from guideloom import BatchLoader, CausalLMDataset, StreamNumpyFormat, StreamStorage, corpus, open_storage

MASKED = np.dtype([("tokens", "<u2"), ("loss_mask", "u1")])


def numbered_documents(shards):
    """Turn a list of shards, each a list of lengths, into documents whose tokens count up from 1."""
    numbers = iter(range(1, 2**16))
    return [[[next(numbers) for _ in range(length)] for length in lengths] for lengths in shards]


def masked_storage(path, shards):
    """Write `numbered_documents`, with no loss on multiples of 3. Return the storage and the documents."""
    storage, shards = StreamStorage(path, StreamNumpyFormat(MASKED)), numbered_documents(shards)
    with storage.sync_writer() as writer:
        for shard, documents in enumerate(shards):
            writer.extend(shard, ({"tokens": d, "loss_mask": [int(token % 3 > 0) for token in d]} for d in documents))
            writer.commit(shard)
    return storage, [document for documents in shards for document in documents]


def answer_storage(path):
    """Build three conversations. At 8 tokens, the first fits, the second keeps some targets, and the third none."""
    texts = {"aa": "!!", "bbbb": "!!!!!!!!", "cccccccc": "!!"}
    records = ({"prompt": prompt, "completion": answer} for prompt, answer in texts.items())
    corpus.build(records, path, schema="prompt-completion", workers=1)
    return open_storage(path)


def restored(view, state):
    """Return the batches that follow a state."""
    loader = BatchLoader(view)
    loader.load_state_dict(state)
    return list(map(as_lists, loader))


def numbered_view(path, length, first=0):
    """Make a view for a transformers model in which sample i is the token `first + i`, twice."""
    storage = token_storage(path, [[np.arange(first, first + length).repeat(2)]])
    return CausalLMDataset(storage, 2, shift_labels=False)


def numbers(batches):
    """Return which samples of a `numbered_view` each batch holds."""
    return [batch["input_ids"][:, 0].tolist() for batch in batches]


def as_lists(sample):
    return {key: value if isinstance(value, list) else value.tolist() for key, value in sample.items()}
