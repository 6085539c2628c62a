"""Whether the data was built with the model's tokenizer and chat template."""

from pathlib import Path
from typing import Any

import numpy as np
import transformers

from guideloom._ingest.tokenizers import IdsOnly, Tokenizer, load_tokenizer
from guideloom.errors import GuideLoomError
from guideloom.pytorch.huggingface._model_fit import has_pairs, is_classifier, some_samples, stored_views
from guideloom.storage import stored_tokenizer
from guideloom.views import OpenStorageView, View, shared_view

_TEXT = "The loom holds 12,345 threads under tension, and the weaver's shuttle crosses them."
_CHAT = [{"role": "user", "content": "What is linen made of?"}, {"role": "assistant", "content": "Flax."}]
_SAMPLES_READ = 64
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
    name = source.tokenizer.get("name")
    size = source.tokenizer["vocab_size"]
    advice = f"Build the data with --tokenizer and the model's name. {_IF_MEANT}"
    if tokenizer is not None:
        if _has_the_ids_of(tokenizer, source):
            return _added_token_flaw(view, tokenizer, size)
        return (
            f"The data has the {size:,} tokens of {name!r}. The model's tokenizer has {len(tokenizer):,}, and gives "
            f"the same ids another meaning. {advice}"
        )
    config = getattr(model, "config", None)
    if not isinstance(config, transformers.PreTrainedConfig):
        return None
    model_size, ends = (getattr(config.get_text_config(), key, None) for key in ("vocab_size", "eos_token_id"))
    if not model_size:
        return None
    if _is_about(model_size, size) and not (ends and size <= np.min(ends) < model_size):
        return None
    return (
        f"The data has the {size:,} tokens of {name!r}, and the model has {model_size:,} and ends texts with id "
        f"{ends}, so it is made for another tokenizer. {advice} A tokenizer that you pass as processing_class is "
        "compared in the place of these numbers."
    )


def _added_token_flaw(view: View[Any], tokenizer: Any, size: int) -> str | None:
    """Look for a token that the tokenizer has gained since the build, and that the data spells with other ids."""
    added = {id for id in tokenizer.get_added_vocab().values() if id >= size} - {tokenizer.pad_token_id}
    for sample in some_samples(view, _SAMPLES_READ) if added else ():
        text = tokenizer.decode(sample.get("input_ids", sample.get("chosen_input_ids", [])))
        if spelled := added.intersection(tokenizer.encode(text, add_special_tokens=False, verbose=False)):
            return (
                f"The data spells {tokenizer.decode([min(spelled)])!r}, which was added to the tokenizer after the "
                "build, so the model would never see that token. Add your tokens first, and then build with "
                f"guideloom.corpus.build(..., tokenizer=tokenizer). {_IF_MEANT}"
            )
    return None


def _is_about(size: int, data_size: int) -> bool:
    """Say whether two vocabularies' sizes fit. Models round theirs up, and some leave out a few added tokens."""
    return 0.99 * data_size <= size <= max(1.1 * data_size, data_size + 256)


def _has_the_ids_of(tokenizer: Any, source: OpenStorageView) -> bool:
    """Say whether the stored ids mean the same to this tokenizer. It may have gained tokens since the build."""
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
    vocabulary = tokenizer.get_vocab()
    size = built_with.vocab_size
    agrees = all(built_with.token_id(token) == id for token, id in vocabulary.items() if id < size)
    return agrees and max(vocabulary.values()) >= size - 1


def default_template(template: Any) -> str | None:
    """Return the template in use. A tokenizer has one chat template, or several by name."""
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


def classifier_flaw(view: View[Any], tokenizer: Any, model: Any) -> str | None:
    """Say why a classifier would read its class at another token in training than in use, if it would.

    A decoder reads the class at the last token that is not padding.
    """
    info = shared_view(view).info
    end = (info.samples.tokenizer or {}).get("eos_id")
    if tokenizer is None or end is None or not is_classifier(model) or not hasattr(model, "score"):
        return None
    is_plain = not (info.samples.chat_template or info.runs_user_code or has_pairs(view))
    if not is_plain or end in (model.config.get_text_config().pad_token_id, tokenizer.encode(_TEXT)[-1]):
        return None
    token = tokenizer.decode([end])
    return (
        f"The model would learn to read its class at the {token!r} that ends each stored text, but its tokenizer adds "
        f"none. Pad with that token, which the model then passes over: tokenizer.pad_token = {token!r}, and "
        f"pad_id={end} on the view. {_IF_MEANT}"
    )


def end_of_turn(view: View[Any], tokenizer: Any) -> int | None:
    """Return the special token that ends an answer, if the view has conversations."""
    stored = default_template(shared_view(view).info.samples.chat_template)
    template = stored or default_template(getattr(tokenizer, "chat_template", None))
    if tokenizer is None or not template:
        return None
    try:
        text = tokenizer.apply_chat_template(_CHAT, tokenize=False, chat_template=template)
    except Exception:  # A template may raise anything, such as for want of a system message.
        return None
    ending = "".join(text.split(_CHAT[-1]["content"])[1:]).rstrip()
    ids = tokenizer.encode(ending, add_special_tokens=False)
    if not ids or ids[-1] not in tokenizer.get_added_vocab().values():
        return None
    # Data need not say which template it was built with.
    is_used = stored or any(ids[-1] in sample.get("input_ids", ()) for sample in some_samples(view))
    return ids[-1] if is_used else None


def stop_at(model: Any, token: int | None) -> None:
    """Add a token to those at which the model stops generating."""
    config = getattr(model, "generation_config", None)
    if token is None or config is None:
        return
    stops = [config.eos_token_id] if isinstance(config.eos_token_id, int) else config.eos_token_id or []
    if token not in stops:
        config.eos_token_id = [*stops, token]


def save_template(template: Any, folder: str) -> None:
    """Write chat templates where a tokenizer that is loaded from the folder finds them."""
    for name, text in template.items() if isinstance(template, dict) else [("default", template)]:
        file = "chat_template.jinja" if name == "default" else f"additional_chat_templates/{Path(name).name}.jinja"
        path = Path(folder, file)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
