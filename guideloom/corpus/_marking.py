"""What `dedup` and `overlap` share: reading datasets part by part on a runner, and writing a column of marks.

Each part's result goes into a note beside the columns. Notes are named by the job, and so by the data, and a rerun
does only the parts that have none. They are removed once the column is committed.
"""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import Any

import numpy as np

from guideloom import _columns
from guideloom._columns import ColumnStore
from guideloom._shards import RecordSource
from guideloom._tokenizers import digest
from guideloom._util import Ints, flag, require, running_total
from guideloom.corpus._notes import Notes
from guideloom.corpus._parts import Part, parts_of
from guideloom.corpus._runners import Runner, runner_for
from guideloom.errors import SchemaError, UnfinishedError
from guideloom.io import run
from guideloom.storage import Selection, Storage, open_undecoded

EXAMPLES = 5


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
    """A marked document, and the earlier copy or the text that it matches. `words` are those that they share."""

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


def storage_to_mark(dataset: Any, storage_options: Mapping[str, Any] | None) -> Storage[Any, Any]:
    if isinstance(dataset, str | os.PathLike):
        dataset = open_undecoded(dataset, storage_options=storage_options)
    if not isinstance(dataset, Storage):
        raise TypeError(f"A dataset must be a path or a storage, not {dataset!r}.")
    if isinstance(dataset, Selection):
        raise SchemaError(
            f"Marks are made on whole datasets, not on selections. Give {dataset.storage_dir}: its selections then "
            "have the column too."
        )
    return dataset


class Marking:
    """One job on some datasets. It is small, and goes to the workers. `settings` also decide the marks."""

    def __init__(
        self, storages: Sequence[Storage[Any, Any]], column: str, kind: str, settings: Any, overwrite: bool
    ) -> None:
        require("pyarrow", "select")
        self.storages, self.column = storages, column
        stores = self.stores()
        self.job = f"{kind}-{digest([settings, [store.table.fingerprint for store in stores]])}"
        for store in stores:
            store.check_writable(column, flag("overwrite", overwrite), self.job)
        self._notes = [Notes(store.work_folder(column)) for store in stores]
        self.first_record = running_total([store.table.records.sum() for store in stores])  # Through all datasets.

    def stores(self) -> list[ColumnStore]:
        stores = []
        for storage in self.storages:
            with storage._described() as (_, store):
                stores.append(store)
        return stores

    def parts(self) -> list[Part]:
        return parts_of([store.table for store in self.stores()])

    def runner(self, workers: int | None, executor: Any, scheduler: str | None) -> AbstractContextManager[Runner]:
        return runner_for(workers, executor, scheduler, [notes.file("") for notes in self._notes])

    def open(self, dataset: int) -> closing[RecordSource]:
        return closing(self.storages[dataset]._open_records())

    def _note(self, step: str, part: Part) -> str:
        return f"{self.job}.{step}.{part.number:07d}"

    def save(self, step: str, part: Part, rows: Any) -> None:
        """Note a step's result for a part, which is integers."""
        self._notes[part.dataset].write(self._note(step, part), np.asarray(rows, "<i8").tobytes())

    def load(self, step: str, part: Part, width: int) -> Ints:
        notes, name = self._notes[part.dataset], self._note(step, part)
        if (data := notes.read(name)) is None:
            notes.remove(name)
            raise UnfinishedError(
                f"{notes.file(name)} is missing or damaged. Check that all workers see the same directory and that "
                "no other job writes this column, and run the same command again."
            )
        return np.frombuffer(data, "<i8").reshape(-1, width)

    def waiting(self, step: str, parts: Iterable[Part]) -> list[Part]:
        done = set().union(*(notes.names() for notes in self._notes))
        return [part for part in parts if self._note(step, part) not in done]

    def place(self, dataset: int, record: int) -> Place:
        with self.open(dataset) as source:
            (origin,) = run(source.shards.origins(np.array([record])))
        path = self.storages[dataset].storage_dir
        return Place(path, record, origin.get("file"), origin.get("line"), origin.get("id"))

    def finish(
        self, parts: Sequence[Part], width: int, example: Callable[[Place, Ints], MarkExample]
    ) -> list[MarkReport]:
        """Write the columns. The step "marks" has noted a row for each marked record, from its number and length on."""
        stores = self.stores()
        reports = [
            self._write(dataset, store, [part for part in parts if part.dataset == dataset], width, example)
            for dataset, store in enumerate(stores)
        ]
        for notes in self._notes:
            notes.remove_all()
        return reports

    def _write(
        self,
        dataset: int,
        store: ColumnStore,
        parts: list[Part],
        width: int,
        example: Callable[[Place, Ints], MarkExample],
    ) -> MarkReport:
        table, examples, documents, tokens = store.table, list[Ints](), 0, 0
        writer = _columns.ColumnWriter(store, _columns.boolean_field(self.column), self.job)
        by_shard = {shard: list(own) for shard, own in groupby(parts, lambda part: part.shard)}
        for shard, (first, stop) in enumerate(pairwise(running_total(table.records))):
            marks = np.zeros(stop - first, bool)
            for part in by_shard.get(shard, ()):
                rows = self.load("marks", part, width)
                marks[rows[:, 0] - first] = True
                documents, tokens = documents + len(rows), tokens + int(rows[:, 1].sum())
                examples += list(rows[: EXAMPLES - len(examples)].copy())
            writer.add(marks)
        writer.commit()
        shown = tuple(example(self.place(dataset, int(row[0])), row[2:]) for row in examples)
        totals = int(table.records.sum()), int(table.rows.sum())
        return MarkReport(store.path, self.column, *totals, documents, tokens, shown)
