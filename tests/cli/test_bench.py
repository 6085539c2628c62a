import json

import pytest
from support import cli, counting_storage

from guideloom import DocumentPickleFormat, DocumentStorage


@pytest.mark.slow
def test_it_ranks_every_backend_and_setting(tmp_path):
    counting_storage(tmp_path, [4000, 4000])
    trials = json.loads(cli("bench", tmp_path, "--sequence-length=8", "--seconds=0.01", "--cold", "--json").stdout)
    rates = [trial["samples_per_second"] for trial in trials]
    assert rates == sorted(rates, reverse=True) and min(rates) > 0
    assert {trial["backend"] for trial in trials} == {"MmapIO()", "PosixPreadIO()", "SeekIO()"}
    assert len({(trial["backend"], trial["options"]) for trial in trials}) == 15


@pytest.mark.slow
def test_documents_need_no_length_and_pickles_need_the_opt_in(tmp_path):
    with DocumentStorage(tmp_path, DocumentPickleFormat()).sync_writer() as writer:
        writer.extend(0, range(100))
    assert "pickles" in cli("bench", tmp_path, check=False).stderr
    assert "Fastest: open_storage(" in cli("bench", tmp_path, "--seconds=0", "--allow-pickle").stdout


def test_too_little_data_is_one_message(tmp_path):
    counting_storage(tmp_path, [100])
    result = cli("bench", tmp_path, check=False)
    assert result.returncode == 1 and "sequence_length" in result.stderr
