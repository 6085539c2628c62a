"""Whether the data was built with the model's tokenizer and chat template."""

from pathlib import Path
from typing import Any

import transformers

from guideloom._tokenizers import IdsOnly, Tokenizer, load_tokenizer
from guideloom.dataset import StoredView, View, shared_view
from guideloom.errors import GuideLoomError
from guideloom.pytorch._fit import stored_views
from guideloom.storage import stored_tokenizer

_TEXT = "The loom holds 12,345 threads under tension, and the weaver's shuttle crosses them."
_CHAT = [{"role": "user", "content": "What is linen made of?"}, {"role": "assistant", "content": "Flax."}]
_IF_MEANT = "If that is as you mean it, set trainer.check_tokenizer = False."


def tokenizer_of(trainer: Any) -> Any:
    """Return the tokenizer that the trainer saves with the model, or None."""
    given = trainer.processing_class
    candidates = given, getattr(given, "tokenizer", None), getattr(trainer.data_collator, "tokenizer", None)
    return next((each for each in candidates if isinstance(each, transformers.PreTrainedTokenizerBase)), None)


def vocabulary_flaw(view: View[Any], tokenizer: Any, model: Any) -> str | None:
    """Say why the data's ids would mean other text to the model. Without a tokenizer, only sizes can tell."""
    source = next((each for each in stored_views(view) if each.tokenizer), None)
    if source is None or source.tokenizer is None or "vocab_size" not in source.tokenizer:
        return None
    name, size = source.tokenizer.get("name"), source.tokenizer["vocab_size"]
    advice = f"Build the data with --tokenizer and the model's name. {_IF_MEANT}"
    if tokenizer is not None:
        if _has_the_ids_of(tokenizer, source):
            return None
        return (
            f"The data has the {size:,} tokens of {name!r}. The model's tokenizer has {len(tokenizer):,}, and gives "
            f"the same ids another meaning. {advice}"
        )
    config = getattr(model, "config", None)
    if not isinstance(config, transformers.PreTrainedConfig):
        return None
    model_size = getattr(config.get_text_config(), "vocab_size", None)
    if not model_size or _is_about(model_size, size):
        return None
    return (
        f"The data has the {size:,} tokens of {name!r}, and the model has {model_size:,}, so it is made for another "
        f"tokenizer. {advice} A tokenizer that you pass as processing_class is compared in place of the size."
    )


def _is_about(size: int, data_size: int) -> bool:
    """Models round their vocabulary up, and some leave out a few added tokens."""
    return 0.99 * data_size <= size <= max(1.1 * data_size, data_size + 256)


def _has_the_ids_of(tokenizer: Any, source: StoredView) -> bool:
    """Compare more leniently than by fingerprint: a token that was added after the build changes no stored id."""
    attributes = source.table.schema.attributes
    stored = attributes["tokenizer"]
    built_with: Tokenizer | None
    try:
        built_with = stored_tokenizer(source.location, attributes, None)
    except (OSError, ValueError, ImportError, GuideLoomError):  # The data has no copy, and the name leads nowhere.
        if tokenizer.is_fast and not str(stored.get("name")).startswith("tiktoken:"):
            return bool(load_tokenizer(tokenizer).fingerprint == stored["fingerprint"])
        built_with = None
    if built_with is None or isinstance(built_with, IdsOnly):
        return _is_about(len(tokenizer), stored["vocab_size"])
    if built_with.definition is None:  # Bytes and tiktoken spell their tokens in another way.
        return bool(tokenizer.encode(_TEXT, add_special_tokens=False) == built_with.encode([_TEXT])[0].tolist())
    vocabulary, size = tokenizer.get_vocab(), built_with.vocab_size
    agrees = all(built_with.token_id(token) == id for token, id in vocabulary.items() if id < size)
    return agrees and max(vocabulary.values()) >= size - 1


def default_template(template: Any) -> str | None:
    """A tokenizer has one chat template, or several by name."""
    default: str | None = template.get("default") if isinstance(template, dict) else template
    return default


def template_flaw(view: View[Any], tokenizer: Any) -> str | None:
    """Say why the model would be saved with another format than it has learned, if it would."""
    learned = default_template(shared_view(view).info.samples.chat_template)
    saved = default_template(getattr(tokenizer, "chat_template", None))
    if not learned or not saved or learned == saved:
        return None
    texts = [tokenizer.apply_chat_template(_CHAT, tokenize=False, chat_template=each) for each in (learned, saved)]
    if texts[0] == texts[1]:
        return None
    return (
        f"The data's chat template writes {texts[0]!r}, but the model would be saved with one that writes "
        f"{texts[1]!r}. Build the data with the tokenizer's template, or set tokenizer.chat_template = None to have "
        f"the data's saved. {_IF_MEANT}"
    )


def save_template(template: Any, folder: str) -> None:
    """Write chat templates where a tokenizer that is loaded from the folder finds them."""
    for name, text in template.items() if isinstance(template, dict) else [("default", template)]:
        file = "chat_template.jinja" if name == "default" else f"additional_chat_templates/{Path(name).name}.jinja"
        path = Path(folder, file)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
