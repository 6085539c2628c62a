import gc
import json
import math
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from common import Watched, example, numbered, own_share, unbroken
from transformers import LlamaConfig, LlamaForCausalLM, TrainingArguments, default_data_collator
from views_support import numbers

from guideloom import CausalLMDataset, StatefulDataLoader
from guideloom.pytorch import Trainer

gc.freeze()  # Each run begins with a full collection.
CONFIG = LlamaConfig(vocab_size=32, hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2)


def train(resume=None, *, save=None, data=None, collator=None, batch_size=3, **options):
    """Return the samples that reached the model, those that were read, and the final weights."""
    torch.manual_seed(0)
    model, backend, seen = LlamaForCausalLM(CONFIG), Watched(), []

    def record(module, args, inputs):
        seen.append(numbers([inputs])[0] if (inputs["labels"] != -100).any() else [])

    model.register_forward_pre_hook(record, with_kwargs=True)
    saving = {"save_steps": 1} if save else {"save_strategy": "no"}
    options |= {"per_device_train_batch_size": batch_size, "num_train_epochs": 2, "data_seed": 0, "use_cpu": True}
    arguments = TrainingArguments(save or "unsaved", disable_tqdm=True, learning_rate=0.01, **saving, **options)
    result = Trainer(model, arguments, collator, numbered(backend) if data is None else data).train(resume)
    assert math.isfinite(result.training_loss)
    dist.barrier()
    return seen, backend.samples, model.lm_head.weight


expected = own_share(unbroken(2, 6))
assert len(expected[3]) == 1 - dist.get_rank()  # In the last step, one rank has nothing.
for accumulated, batches_done in (1, range(1, 8)), (3, [3, 4, 7]):
    folder, options = f"by-{accumulated}", {"gradient_accumulation_steps": accumulated}
    seen, _, weights = train(save=folder, **options)
    assert seen == expected and weights.isfinite().all()
    for step, done in enumerate(batches_done, 1):
        seen, read, resumed = train(f"{folder}/checkpoint-{step}", **options)
        assert seen == expected[done:] and torch.equal(resumed, weights)
        assert read == [sample for batch in expected[done:] for sample in batch]

stored = json.loads(Path("by-1/checkpoint-2/trainer_state.json").read_text())["stateful_callbacks"]
assert stored["GuideLoomPosition"]["attributes"]["position"]["observation_offset"] == 12
assert train("by-1/checkpoint-2", restore_callback_states_from_checkpoint=True)[0] == expected[2:]
assert train("by-1/checkpoint-2", ignore_data_skip=True)[0][:4] == expected[:4]

for options in {"batch_size": 1, "gradient_accumulation_steps": 3}, {"batch_size": 2}:
    other = train("by-1/checkpoint-2", **options)[0]
    assert [sample for batch in other for sample in batch] == [sample for batch in expected[2:] for sample in batch]

assert train(collator=lambda samples: default_data_collator(samples[::-1]))[0] == [batch[::-1] for batch in expected]
own = StatefulDataLoader(numbered(), local_batch_size=3, shuffle=True, shuffle_seed=5)
assert train(data=own)[0] == own_share(unbroken(2, 6, shuffle_seed=5, drop_last=True))
with pytest.raises(ValueError, match="shift_labels=False"):
    train(data=CausalLMDataset(numbered().storage, 2, shift_labels=True))

for _ in range(2):
    trainer = example("finetune.py")["trainer"]
    assert trainer.state.epoch == 2 and math.isfinite(trainer.state.log_history[-1]["eval_loss"])
