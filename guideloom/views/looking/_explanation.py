"""`Explanation`: what `view.explain()` returns, and how it is shown."""

from collections.abc import Iterator
from dataclasses import dataclass, fields
from typing import Any

from guideloom.storage.looking import Html, Result, caption, card, counted, fact_table, origin_in_words, passage
from guideloom.views._open_view import Trace


@dataclass(frozen=True)
class TextPart:
    """A run of text that is all learned, all part of a pair's rejected answer, or neither."""

    text: str
    learned: bool
    rejected: bool = False


@dataclass(frozen=True, repr=False, kw_only=True)
class Excerpt(Result, Trace):
    """A `Trace` with its content: the part of one document that a sample holds, up to the limit.

    Attributes:
        text: The decoded tokens, or a record of a `DocumentStorage` in brief. None if there is no tokenizer.
        cut: How many more rows, or characters of a record, lie beyond the limit.
        fields: The stored values of each field. None for a `DocumentStorage`.
        arrays: The shape, type and range of each field that is a large array.
        learned: For each token, whether this sample's loss trains towards it. None if the sample does not say.
        parts: The text, cut where `learned` changes. Only for data with a loss mask.
        is_document: False where the files do not mark documents, so that a record is a whole file.
    """

    text: str | None = None
    cut: int = 0
    fields: dict[str, Any] | None = None
    arrays: dict[str, str] | None = None
    learned: list[bool] | None = None
    parts: list[TextPart] | None = None
    is_document: bool = True

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON values that `guideloom show --json` prints for a document."""
        values = {field.name: getattr(self, field.name) for field in fields(Trace) if field.name != "fingerprint"}
        content = {"cut": self.cut, "fields": self.fields, "arrays": self.arrays, "text": self.text}
        values |= {name: value for name, value in content.items() if value is not None}
        if self.parts is not None:
            values["parts"] = list(map(_part_values, self.parts))
        return values

    def _lines(self) -> Iterator[str]:
        """Content has a margin, so that none of it can pass for a heading: + if learned, - if rejected, else |."""
        yield _heading(self)
        for part in _text_parts(self):
            margin = _MARGINS[_role(part)]
            yield from (f"  {margin} {line}" for line in part.text.split("\n"))
        yield from (f"  {name!r}: {values}" for name, values in _other_fields(self).items())
        if self.cut:
            yield f"  ... and {self.cut:,} more. Raise the limit to see them."

    def _repr_html_(self) -> str:
        return str(card(self.path, *_blocks(self)))


@dataclass(frozen=True, repr=False)
class Explanation(Result):
    """What one sample is made of. Printed, it is what `guideloom show` prints.

    Attributes:
        index: The sample's index, or its position in a run.
        source: The mix's name for the sample's source. None if there is no mix.
        documents: The parts of documents that the sample holds, in order. Each is a `Trace` that also has its `text`,
            its stored `fields`, `learned` with a boolean for each token, and the number of tokens `cut` by the limit.
            On data with a loss mask, `parts` is the text in runs, each with `text`, `learned` and `rejected`.
        notes: What the documents do not show, such as the effect of a map.
    """

    index: int
    source: str | None
    documents: list[Excerpt]
    notes: list[str]

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON values that `guideloom show --json` prints for a sample."""
        values = {"index": self.index, "documents": [each.to_dict() for each in self.documents], "source": self.source}
        return values | {"notes": self.notes} if self.notes else values

    def _lines(self) -> Iterator[str]:
        if self.source is not None:
            yield f"from source {self.source!r}"
        for document in self.documents:
            yield from document._lines()
        yield from self.notes

    def _repr_html_(self) -> str:
        title = f"sample {self.index:,}" + ("" if self.source is None else f", from source {self.source!r}")
        blocks = [block for document in self.documents for block in _blocks(document)]
        return str(card(title, *blocks, *map(caption, self.notes)))


class Explanations(Result, list[Explanation]):
    """The list that `explain` returns for several indices."""

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON values of each sample, under "samples"."""
        return {"samples": [sample.to_dict() for sample in self]}

    def _lines(self) -> Iterator[str]:
        for at, sample in enumerate(self):
            yield from [""] if at else []
            yield f"== sample {sample.index}"
            yield from sample._lines()

    def _repr_html_(self) -> str:
        return "".join(sample._repr_html_() for sample in self)


_MARGINS = {"learned": "+", "rejected": "-", "not learned": "|"}


def _role(part: TextPart) -> str:
    if part.learned:
        return "learned"
    return "rejected" if part.rejected else "not learned"


def _part_values(part: TextPart) -> dict[str, Any]:
    values = {"learned": part.learned, "text": part.text}
    return values | {"rejected": True} if part.rejected else values


def _heading(excerpt: Excerpt) -> str:
    heading = f"{'document' if excerpt.is_document else 'file'} {excerpt.record}"
    if excerpt.fields is not None:
        heading += f", rows {excerpt.start:,} to {excerpt.start + excerpt.length:,}"
    origin = origin_in_words(excerpt.file, excerpt.line, excerpt.id)
    return f"{heading}: {', '.join(origin)}" if origin else heading


def _text_parts(excerpt: Excerpt) -> list[TextPart]:
    if excerpt.parts is not None:
        return excerpt.parts
    return [] if excerpt.text is None else [TextPart(excerpt.text, learned=False)]


def _other_fields(excerpt: Excerpt) -> dict[str, Any]:
    """Return the fields to show beside the text. The text stands for all but the spans."""
    values = (excerpt.fields or {}) | (excerpt.arrays or {})
    return values if excerpt.text is None else {name: value for name, value in values.items() if name == "spans"}


def _blocks(excerpt: Excerpt) -> Iterator[Html]:
    heading = _heading(excerpt)
    if excerpt.learned is not None:
        heading += f" ({sum(excerpt.learned):,} of {counted(len(excerpt.learned), 'token')} learned)"
    yield caption(heading)
    for part in _text_parts(excerpt):
        yield passage(part.text, None if excerpt.parts is None else _role(part))
    yield fact_table({name: str(values) for name, values in _other_fields(excerpt).items()})
    if excerpt.cut:
        yield caption(f"... and {excerpt.cut:,} more. Raise the limit to see them.")
