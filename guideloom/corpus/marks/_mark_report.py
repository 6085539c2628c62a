"""What `dedup` and `overlap` return."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Place:
    """A record of the dataset at `path`, and where it came from. A text in a file has only `file` and `line`."""

    path: str | None = None
    record: int | None = None
    file: str | None = None
    line: int | None = None
    id: str | int | None = None

    def __str__(self) -> str:
        known = [f"document {self.record} of {self.path}"] if self.path else []
        known += [self.file] if self.file else []
        known += [f"{name} {value}" for name, value in (("line", self.line), ("id", self.id)) if value is not None]
        return ", ".join(known)


@dataclass(frozen=True)
class MarkExample:
    """A marked document, and the earlier copy or the text that it matches. `words` are the shared words."""

    document: Place
    match: Place
    words: str | None = None


@dataclass(frozen=True)
class MarkReport:
    """What `dedup` or `overlap` marked in one dataset, with the first five examples."""

    path: str
    column: str
    documents: int
    tokens: int
    marked_documents: int
    marked_tokens: int
    examples: tuple[MarkExample, ...]
