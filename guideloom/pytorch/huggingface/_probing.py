"""Asking a model what it does, by forward passes that the run does not notice."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

# The hooks of these libraries make a model work: they gather its shards, or move its weights. Other hooks only watch.
_LIBRARIES = ("torch", "transformers", "accelerate", "deepspeed", "peft", "bitsandbytes", "compressed_tensors")


@contextmanager
def replaced(owner: Any, **values: Any) -> Iterator[None]:
    """Give an object other attributes for a while."""
    before = {name: vars(owner)[name] for name in values if name in vars(owner)}
    vars(owner).update(values)
    try:
        yield
    finally:
        for name in values:
            del vars(owner)[name]
        vars(owner).update(before)


def probe(model: Any, inputs: Mapping[str, Any]) -> Any:
    """Return a model's outputs, and leave no trace in its mode, its gradients, the user's hooks or the generators.

    The shards of a model talk to each other, so all processes must probe at the same point of the run.
    """
    device = next(value.device for value in inputs.values() if isinstance(value, torch.Tensor))
    with ExitStack() as changes:
        changes.enter_context(torch.no_grad())
        changes.enter_context(torch.random.fork_rng([device] if device.type == "cuda" else []))
        for module in model.modules():
            changes.callback(setattr, module, "training", module.training)
            module.training = False
            for hooks in module._forward_pre_hooks, module._forward_hooks:
                watching = {key: hook for key, hook in hooks.items() if not _is_of_a_library(hook)}
                changes.callback(hooks.update, watching)
                hooks.update(dict.fromkeys(watching, _do_nothing))
        return model(**inputs)


def _is_of_a_library(hook: Any) -> bool:
    function = getattr(hook, "func", hook)  # A hook may be a partial.
    return str(getattr(function, "__module__", "")).startswith(_LIBRARIES)


def _do_nothing(*_: Any) -> None:
    pass
