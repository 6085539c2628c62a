"""The three storages against a model made of lists."""

import shutil
import tempfile
from itertools import groupby

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import guideloom as gl
from guideloom.errors import RecordError, ShardExistsError, UnfinishedError

DTYPE = [("tokens", "u4")]
LENGTHS = st.sampled_from([0, 1, 2, 7, 2047, 2048, 2049, 5000])  # Around the stride of the row index.
RECORDS = st.lists(st.lists(LENGTHS, max_size=3), max_size=4)


class Storages(RuleBasedStateMachine):
    """Every row has a number of its own. A record is a list of spans, and a span is a range of those numbers."""

    @initialize(backend=st.sampled_from([gl.MmapIO(), gl.PosixPreadIO(), gl.SeekIO()]))
    def start(self, backend):
        self.folder, self.shards, self.unfinished, self.rows_made = tempfile.mkdtemp(), [], False, 0
        self.storages = [
            gl.StreamStorage(f"{self.folder}/stream", gl.StreamNumpyFormat(DTYPE), backend),
            gl.StreamWithMetaStorage(f"{self.folder}/meta", gl.StreamSpanFormat(DTYPE), backend),
            gl.DocumentStorage(f"{self.folder}/documents", gl.DocumentMsgpackFormat(), backend),
        ]

    def teardown(self):
        shutil.rmtree(getattr(self, "folder", ""), ignore_errors=True)

    def span(self, length):
        self.rows_made += length
        return range(self.rows_made - length, self.rows_made)

    @staticmethod
    def encode(storage, record):
        fields = {"tokens": [row for span in record for row in span]}
        if isinstance(storage, gl.StreamWithMetaStorage):
            fields["spans"] = [(len(span), span.start) for span in record]
        return fields

    def write(self, shard, lengths, overwrite=False):
        records = [list(map(self.span, record)) for record in lengths]
        for storage in self.storages:
            with storage.sync_writer(overwrite) as writer:
                for record in records:
                    writer.append(shard, self.encode(storage, record))
                    with pytest.raises(RecordError):
                        writer.append(shard, {"tokens": [1, object()], "spans": []})
                writer.commit(shard)
        return records

    @rule(lengths=RECORDS)
    def add_shard(self, lengths):
        self.shards.append(self.write(len(self.shards), lengths))
        self.unfinished = False

    @precondition(lambda self: self.shards)
    @rule(lengths=RECORDS, place=st.integers(0, 99))
    def overwrite(self, lengths, place):
        shard = place % len(self.shards)
        with pytest.raises(ShardExistsError):
            self.write(shard, lengths)
        self.shards[shard] = self.write(shard, lengths, overwrite=True)

    @precondition(lambda self: len(self.shards) % 3 == 2)
    @rule()
    def abandon(self):
        for storage in self.storages:
            with pytest.raises(InterruptedError), storage.sync_writer() as writer:
                writer.append(len(self.shards), self.encode(storage, [self.span(3)]))
                raise InterruptedError
            with pytest.raises(UnfinishedError):
                storage.sync_reader().open()
        self.unfinished = True

    @precondition(lambda self: self.shards and not self.unfinished)
    @rule()
    def seal(self):
        for storage in self.storages:
            storage.seal()
            assert gl.verify(storage.storage_dir) == []

    def rows(self):
        """List each row's number, its span's metadata and its record's number."""
        records = [record for shard in self.shards for record in shard]
        return [(row, span.start, number) for number, record in enumerate(records) for span in record for row in span]

    @precondition(lambda self: not self.unfinished and self.rows())
    @rule(start=st.integers(0, 10**6), length=LENGTHS)
    def read_rows(self, start, length):
        rows = self.rows()
        start %= len(rows)
        expected = [rows[(start + step) % len(rows)] for step in range(length)]
        for storage in self.storages[:2]:
            with storage.sync_reader() as reader:
                sample = reader.read(start, length)
            assert sample["tokens"].tolist() == [row[0] for row in expected]
        assert [sample["spans"][index] for index in sample["span_index"]] == [row[1] for row in expected]

    @precondition(lambda self: not self.unfinished and self.rows())
    @rule(picks=st.lists(st.integers(0, 10**6), min_size=1, max_size=4), length=LENGTHS)
    def read_windows(self, picks, length):
        rows = self.rows()
        length = min(max(length, 1), len(rows))
        indices = [pick % (len(rows) // length) for pick in picks]
        windows = [rows[index * length : (index + 1) * length] for index in indices]
        for storage in self.storages[:2]:
            with gl.StreamDataset(storage, length).sync_reader() as reader:
                batch, traces = reader.read_batch(indices), reader.trace(indices[0])
            assert batch["tokens"].tolist() == [[row[0] for row in window] for window in windows]
            records = [(number, len(list(run))) for number, run in groupby(row[2] for row in windows[0])]
            assert [(trace.record, trace.length) for trace in traces] == records
        for spans, index, window in zip(batch["spans"], batch["span_index"], windows, strict=True):
            assert [spans[place] for place in index] == [row[1] for row in window]

    @precondition(lambda self: self.shards and not self.unfinished)
    @invariant()
    def records_match(self):
        expected = [[row for span in record for row in span] for shard in self.shards for record in shard]
        for storage in self.storages:
            with gl.DocumentDataset(storage).sync_reader() as reader:
                assert [list(sample["tokens"]) for sample in reader] == expected


TestStorages = pytest.mark.slow(Storages.TestCase)
TestStorages.settings = settings(max_examples=25, stateful_step_count=12)
