"""Records that are tokenized already: their ids without padding, and any loss mask that they carry."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from guideloom._core.kernels import IGNORED
from guideloom._ingest.files import MASK_KEYS, MISSING, field
from guideloom._ingest.tokenizers import Ids, Tokenizer
from guideloom.errors import RecordError

_ATTENTION = "attention_mask"
_OTHER_NAMES = {"attention_masks": _ATTENTION, "label_ids": "labels"}
_KEYS = (_ATTENTION, *MASK_KEYS, *_OTHER_NAMES, "assistant_mask", "assistant_tokens_mask", "label_mask", "loss_masks")
_PADDING = "padding"  # The name by which a user says that repeated ids are meant.
_REPEATS = 3  # This many padding ids in a row, at either end, are no accident.


class Tokenized(NamedTuple):
    ids: Ids
    mask: NDArray[np.uint8] | None  # None if every id is learned.


class IdsReader:
    """Reads the ids under `text_field`. `keys` are the places where their masks may be."""

    def __init__(self, text_field: str, tokenizer: Tokenizer, ignored: frozenset[str]) -> None:
        parent, dot, _ = text_field.rpartition(".")
        paths = dict.fromkeys(prefix + key for prefix in ("", parent + dot) for key in _KEYS)
        self.keys = tuple(path for path in paths if path != text_field and ignored.isdisjoint((path, _mask_kind(path))))
        self._tokenizer = tokenizer
        pad_id = tokenizer.token_id(tokenizer.named_tokens().get("pad_token", ""))
        self._padding_ids = () if _PADDING in ignored else (pad_id, tokenizer.eos_id, 0)  # pad_sequence uses 0.

    def mask_fields(self, record: Mapping[str, Any]) -> dict[str, Any]:
        """Return a record's values under `keys`, apart from an attention mask that marks no padding."""
        found = {}
        for key in self.keys:
            value = field(record, key)
            if value is MISSING or value is None or (_mask_kind(key) == _ATTENTION and _is_all_ones(value)):
                continue
            found[key] = value
        return found

    def may_be_padded(self, ids: list[int], record: Any) -> bool:
        has_attention_mask = any(_mask_kind(key) == _ATTENTION for key in self._masks(record))
        return has_attention_mask or any(ids[at] in self._padding_ids and _has_run_at(ids, at) for at in (0, -1))

    def read(self, ids: list[int], record: Any) -> Tokenized:
        masks = self._masks(record)
        is_real = learned = None
        for key, values in masks.items():
            if _mask_kind(key) == _ATTENTION:
                is_real = _flags(key, values, ids)
            elif _mask_kind(key) != "labels":
                learned = _both(learned, _flags(key, values, ids))
            elif IGNORED in values:  # Labels that leave nothing out are a copy of the ids, or classes.
                learned = _both(learned, _mask_of_labels(key, values, ids))
        if is_real is None:
            self._refuse_padding(ids, learned)
        elif not is_real.all():
            ids = [id for id, flag in zip(ids, is_real.tolist(), strict=True) if flag]
            learned = None if learned is None else learned[is_real]
        self._check_range(ids)
        return Tokenized(np.array(ids, "<u4"), None if learned is None or learned.all() else learned.astype(np.uint8))

    def _masks(self, record: Any) -> dict[str, list[Any]]:
        if type(record) is not dict:
            return {}
        return {key: values for key in self.keys if type(values := field(record, key)) is list}

    def _refuse_padding(self, ids: list[int], learned: NDArray[np.bool_] | None) -> None:
        for at, verb in ((0, "begins"), (-1, "ends")):
            if ids[at] in self._padding_ids and _has_run_at(ids, at) and (learned is None or learned[at]):
                raise RecordError(
                    f"it {verb} with a run of the id {ids[at]}, which looks like padding and would be learned (keep "
                    f"its {_ATTENTION!r} beside the ids, or give --ignore {_PADDING})"
                )

    def _check_range(self, ids: list[int]) -> None:
        tokenizer = self._tokenizer
        for id in (min(ids, default=0), max(ids, default=0)):
            if not 0 <= id < tokenizer.vocab_size:
                raise RecordError(
                    f"it holds the id {id}, but those of {tokenizer.name!r} run from 0 to {tokenizer.vocab_size - 1} "
                    "(name the tokenizer that made it with --tokenizer)"
                )


def is_ids(value: Any) -> bool:
    return type(value) is list and set(map(type, value)) == {int}


def _is_all_ones(values: Any) -> bool:
    values = values.tolist() if hasattr(values, "tolist") else values
    return isinstance(values, list | tuple) and values.count(1) == len(values)


def _mask_kind(path: str) -> str:
    """Return the usual name of the mask at a path, such as "labels" for "batch.label_ids"."""
    name = path.rpartition(".")[2]
    return _OTHER_NAMES.get(name, name)


def _has_run_at(ids: list[int], end: int) -> bool:
    """Say whether the ids begin (0) or end (-1) with a run of one id."""
    return (ids[-_REPEATS:] if end else ids[:_REPEATS]) == [ids[end]] * _REPEATS


def _both(first: NDArray[np.bool_] | None, second: NDArray[np.bool_]) -> NDArray[np.bool_]:
    return second if first is None else first & second


def _flags(key: str, values: list[Any], ids: list[int]) -> NDArray[np.bool_]:
    _check_length(key, values, ids)
    if values.count(0) + values.count(1) != len(values):
        raise RecordError(f"its {key!r} must hold only 0 and 1 {_way_out(key)}")
    return np.array(values, bool)


def _mask_of_labels(key: str, labels: list[Any], ids: list[int]) -> NDArray[np.bool_]:
    _check_length(key, labels, ids)
    if any(label not in (IGNORED, id) for label, id in zip(labels, ids, strict=True)):
        raise RecordError(
            f"each of its {key!r} must be -100 or the id at the same place, without a shift {_way_out(key)}"
        )
    mask: NDArray[np.bool_] = np.array(labels) != IGNORED
    return mask


def _check_length(key: str, values: list[Any], ids: list[int]) -> None:
    if len(values) != len(ids):
        raise RecordError(f"its {key!r} has {len(values):,} values, but there are {len(ids):,} ids {_way_out(key)}")


def _way_out(key: str) -> str:
    return f"(if it is no mask, give --ignore {key})"
