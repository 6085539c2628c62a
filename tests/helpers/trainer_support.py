"""Tiny models, a tokenizer and a pair of processes, for the tests of the trainers."""

import multiprocessing
import os
import pickle
import traceback

import accelerate
import tokenizers
import torch
import transformers
from transformers.convert_slow_tokenizer import bytes_to_unicode

import guideloom as gl

EOS, END_OF_TURN = 256, 257
SHAPE = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
QUIET = {"use_cpu": True, "bf16": False, "disable_tqdm": True, "save_strategy": "no", "dataloader_pin_memory": False}
TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}<|done|>{% endfor %}"
    "{{ 'assistant: ' if add_generation_prompt }}"
)


def letter_tokenizer(order=range(256), **options):
    """Make a tokenizer of transformers whose ids are the bytes, as those of the built-in one are."""
    spellings = bytes_to_unicode()
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({spellings[byte]: id for id, byte in enumerate(order)}, []))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    inner.add_special_tokens(["<|endoftext|>", "<|done|>"])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="<|endoftext|>", **options)


def tiny(kind="llama", head=transformers.AutoModelForCausalLM, **settings):
    torch.manual_seed(0)
    settings = {**SHAPE, "vocab_size": 258, "bos_token_id": None, "eos_token_id": EOS, "pad_token_id": 0, **settings}
    return head.from_config(transformers.AutoConfig.for_model(kind, **settings))


def arguments(folder, config=transformers.TrainingArguments, **options):
    return config(folder / "run", **{**QUIET, "max_steps": 1, "gradient_checkpointing": False, **options})


def built(path, records, **options):
    gl.corpus.build(iter(records), path, workers=1, **options)
    return gl.open_storage(path)


def watch(model):
    """Return a list that gains the arguments of each call to the model."""
    calls = []
    model.register_forward_pre_hook(lambda module, args, inputs: calls.append(inputs), with_kwargs=True)
    return calls


def flat_weights(model):
    return torch.cat([weight.detach().flatten() for weight in model.parameters()])


def on_two_ranks(folder, work):
    """Return what `work()` gives in each process of a real group. They are forked, which saves importing again."""
    ranks = [multiprocessing.get_context("fork").Process(target=_run, args=(folder, rank, work)) for rank in range(2)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join(120)
        process.kill()
    results = [pickle.loads((folder / f"result-{rank}").read_bytes()) for rank in range(2)]
    for _, failure in results:
        assert failure is None, failure
    return [value for value, _ in results]


def _run(folder, rank, work):
    accelerate.state.AcceleratorState._reset_state(True)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", (folder / "group").as_uri(), rank=rank, world_size=2)
    try:
        result = work(), None
    except BaseException:
        result = None, traceback.format_exc()
    (folder / f"result-{rank}").write_bytes(pickle.dumps(result))
