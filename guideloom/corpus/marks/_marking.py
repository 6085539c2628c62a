"""`Marking`: one run of a job that writes a column of true and false.

1. The job makes a `Marking`, and enters `running`.
2. It runs its steps over the parts. Each step saves its result for each part in `results`, so a rerun
   does only the parts that have none.
3. Its last step is named `MARKS`, and calls `save_marks`. `finish` then writes the column and removes the results.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import groupby, pairwise
from typing import Any, TypeAlias

import numpy as np

from guideloom._core import Ints, flag, require, running_total
from guideloom._ingest.tokenizers import digest
from guideloom._io import run
from guideloom.corpus.jobs import JobDatasets, Runner, RunnerOptions, StepResults
from guideloom.corpus.marks._mark_report import MarkExample, MarkReport, Place
from guideloom.storage import StorageSpec
from guideloom.storage.columns import ColumnStore, DedupRun, folder_of
from guideloom.storage.reading import Part

MARKS = "marks"
_MAX_EXAMPLES = 5

# Makes the example of a marked document, from the number by which the job saved what that document matches.
MakeExample: TypeAlias = Callable[[Place, int], MarkExample]


class Marking:
    """It is small, and is sent to the workers. `settings` are all that decides the marks besides the datasets."""

    def __init__(self, specs: Sequence[StorageSpec], column: str, kind: str, settings: Any, overwrite: bool) -> None:
        require("pyarrow", "select")
        self._column = column
        self._overwrite = flag("overwrite", overwrite)
        self.datasets = JobDatasets(specs)
        # The column stores this, so that the same job may replace the column unasked.
        self.job_id = f"{kind}-{digest([settings, self.datasets.fingerprints])}"
        stores = self.datasets.stores()
        for store in stores:
            store.check_writable(column)
        self._refuse_taken_name(stores)
        self.results = StepResults(self.job_id, [store.work_folder(column) for store in stores])

    def _refuse_taken_name(self, stores: Sequence[ColumnStore]) -> None:
        for store in () if self._overwrite else stores:
            column = store.find(self._column)
            if column and column.job != self.job_id:
                raise store.name_is_taken(column)

    @contextmanager
    def running(self, options: RunnerOptions) -> Iterator[Runner]:
        """Wait for other jobs that write this column, since they share the results' folder. Then give a runner."""
        homes = [store.home for store in self.datasets.stores()]
        homes.sort(key=lambda home: os.path.realpath(home.location.path))  # One order for all jobs, so none deadlocks.
        with ExitStack() as held:
            for home in homes:
                held.enter_context(home.turn(folder_of(self._column)))
            self._refuse_taken_name(self.datasets.stores())
            yield held.enter_context(options.open(self.results.folders))

    def save_marks(self, part: Part, marks: Any) -> None:
        """Save a row for each marked record of a part: its number, its length, and a number for what it matches."""
        self.results.save(MARKS, part, marks)

    def _load_marks(self, part: Part) -> Ints:
        return self.results.load(MARKS, part, row_width=3)

    def place(self, dataset: int, record: int) -> Place:
        with self.datasets.open(dataset) as source:
            (origin,) = run(source.shards.origins(np.array([record])))
        path = self.datasets.specs[dataset].path
        return Place(path, record, origin.get("file"), origin.get("line"), origin.get("id"))

    def finish(
        self, parts: Sequence[Part], make_example: MakeExample, dedup_runs: Sequence[DedupRun] | None = None
    ) -> list[MarkReport]:
        """Write each dataset's column, and return its report. Call it within `running`."""
        reports = []
        for dataset, store in enumerate(self.datasets.stores()):
            own_parts = [part for part in parts if part.dataset == dataset]
            self._write_column(store, own_parts, dedup_runs[dataset] if dedup_runs else None)
            reports.append(self._report(dataset, store, own_parts, make_example))
        self.results.remove_all()
        return reports

    def _write_column(self, store: ColumnStore, parts: list[Part], dedup_run: DedupRun | None) -> None:
        from guideloom.storage.columns import Write, boolean_schema, table_of, write_columns

        parts_by_shard = {shard: list(own) for shard, own in groupby(parts, lambda part: part.shard)}

        def tables() -> Iterator[Any]:
            for shard, (first, stop) in enumerate(pairwise(running_total(store.table.records))):
                is_marked = np.zeros(stop - first, bool)
                for part in parts_by_shard.get(shard, ()):
                    is_marked[self._load_marks(part)[:, 0] - first] = True
                yield table_of({self._column: is_marked})

        how = Write(self._overwrite, self.job_id, {self._column: dedup_run})
        write_columns(store, boolean_schema(self._column), tables, how)

    def _report(self, dataset: int, store: ColumnStore, parts: list[Part], make_example: MakeExample) -> MarkReport:
        first_marks: list[list[int]] = []
        marked_documents = marked_tokens = 0
        for part in parts:
            marks = self._load_marks(part)
            marked_documents += len(marks)
            marked_tokens += int(marks[:, 1].sum())
            first_marks += marks[: _MAX_EXAMPLES - len(first_marks)].tolist()
        return MarkReport(
            path=store.path,
            column=self._column,
            documents=int(store.table.records.sum()),
            tokens=int(store.table.rows.sum()),
            marked_documents=marked_documents,
            marked_tokens=marked_tokens,
            examples=tuple(make_example(self.place(dataset, record), match) for record, _, match in first_marks),
        )
