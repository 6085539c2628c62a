"""What `dedup` and `overlap` share: reading datasets part by part on a runner, and writing a column of marks.

Each part's result goes into a note beside the columns. Notes are named by the job, and so by the data, and a rerun
does only the parts that have none. They are removed once the column is committed.
"""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import Any

import numpy as np

from guideloom._core import Ints, flag, require, running_total
from guideloom._ingest.tokenizers import digest
from guideloom._io import run
from guideloom.corpus.jobs import Notes, Runner, runner_for
from guideloom.errors import ColumnError, SchemaError, UnfinishedError
from guideloom.storage import Part, Selection, Storage, open_undecoded, parts_of
from guideloom.storage import columns as _columns
from guideloom.storage.columns import DEDUP, ColumnStore, DedupRun, compared, folder_of, seen_from
from guideloom.storage.shards import RecordSource, describe_dtype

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
        self.storages, self.column, self._overwrite = storages, column, flag("overwrite", overwrite)
        stores = self._open_stores()
        self._fingerprints = [store.table.fingerprint for store in stores]
        self.job = f"{kind}-{digest([settings, self._fingerprints])}"
        for store in stores:
            store.check_writable(column)
        self._refuse_taken_name()
        self._notes = [Notes(store.work_folder(column)) for store in stores]
        self.first_record = running_total([store.table.records.sum() for store in stores])  # Through all datasets.

    def _open_stores(self) -> list[ColumnStore]:
        stores = []
        for storage in self.storages:
            with storage._described() as (_, store):
                stores.append(store)
        return stores

    def stores(self) -> list[ColumnStore]:
        stores = self._open_stores()
        for dataset, store in enumerate(stores):
            self._refuse_changed(dataset, store.table.fingerprint)
        return stores

    def _refuse_changed(self, dataset: int, fingerprint: str) -> None:
        if fingerprint != self._fingerprints[dataset]:
            path = self.storages[dataset].storage_dir
            raise ColumnError(f"{path} has changed while it was being marked. Run the same command again.")

    def _refuse_taken_name(self) -> None:
        for store in () if self._overwrite else self.stores():
            if (column := store.find(self.column)) and column.job != self.job:
                raise store.name_is_taken(column)

    def parts(self) -> list[Part]:
        return parts_of([store.table for store in self.stores()])

    @contextmanager
    def running(self, workers: int | None, executor: Any, scheduler: str | None) -> Iterator[Runner]:
        """Give a runner, once other jobs for this column are done: they share its notes. `finish` goes within."""
        homes = [store.home for store in self.stores()]
        with ExitStack() as stack:
            for home in sorted(homes, key=lambda home: os.path.realpath(home.location.path)):  # One order for all jobs.
                stack.enter_context(home.turn(folder_of(self.column)))
            self._refuse_taken_name()
            yield stack.enter_context(runner_for(workers, executor, scheduler, [each.file("") for each in self._notes]))

    @contextmanager
    def open(self, dataset: int) -> Iterator[RecordSource]:
        with closing(self.storages[dataset]._open_records()) as source:
            self._refuse_changed(dataset, source.fingerprint)
            yield source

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
        reports = []
        for dataset, (store, dedup_run) in enumerate(zip(self.stores(), self._dedup_runs(), strict=True)):
            own = [part for part in parts if part.dataset == dataset]
            self._write(store, own, width, dedup_run)
            reports.append(self._report(dataset, store, own, width, example))
        for notes in self._notes:
            notes.remove_all()
        return reports

    def _dedup_runs(self) -> list[DedupRun | None]:
        """Say, for each dataset, which others its marks depend on."""
        stores = self.stores()
        if not self.job.startswith(DEDUP):
            return [None for _ in stores]
        others = []
        for storage, store in zip(self.storages[:-1], stores, strict=False):
            dtype = store.table.schema.dtype if storage._foreign is None else storage._foreign[1]
            described = None if dtype is None else describe_dtype(np.dtype(dtype))
            others.append((compared(store.location, store.table.layout, described), store.location))
        return [
            DedupRun(self.job, [seen_from(other, place, store.location) for other, place in others[:dataset]])
            for dataset, store in enumerate(stores)
        ]

    def _write(self, store: ColumnStore, parts: list[Part], width: int, dedup_run: DedupRun | None) -> None:
        by_shard = {shard: list(own) for shard, own in groupby(parts, lambda part: part.shard)}

        def tables() -> Iterator[Any]:
            for shard, (first, stop) in enumerate(pairwise(running_total(store.table.records))):
                marks = np.zeros(stop - first, bool)
                for part in by_shard.get(shard, ()):
                    marks[self.load("marks", part, width)[:, 0] - first] = True
                yield _columns.table_of({self.column: marks})

        how = _columns.Write(self._overwrite, self.job, {self.column: dedup_run})
        _columns.write_columns(store, _columns.boolean_schema(self.column), tables, how)

    def _report(
        self,
        dataset: int,
        store: ColumnStore,
        parts: list[Part],
        width: int,
        example: Callable[[Place, Ints], MarkExample],
    ) -> MarkReport:
        examples, documents, tokens = list[Ints](), 0, 0
        for part in parts:
            rows = self.load("marks", part, width)
            documents += len(rows)
            tokens += int(rows[:, 1].sum())
            examples += list(rows[: EXAMPLES - len(examples)].copy())
        shown = tuple(example(self.place(dataset, int(row[0])), row[2:]) for row in examples)
        totals = int(store.table.records.sum()), int(store.table.rows.sum())
        return MarkReport(store.path, self.column, *totals, documents, tokens, shown)
