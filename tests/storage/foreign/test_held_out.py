"""Token files whose names say that they are held out are not trained on by accident."""

import pytest
from foreign import files
from foreign.files import tokens_in
from hypothesis import given
from hypothesis import strategies as st

from guideloom import open_storage
from guideloom.errors import SchemaError

HELD_OUT = ["val", "valid", "validation", "test", "dev", "eval", "mask"]
HELD_OUT += ["holdout", "held_out", "hold-out", "testing", "evaluation", "valset", "devel", "tst"]
ORDINARY = ["web", "values", "latest", "device", "contest", "holder", "masked", "interval", "output"]


def write(folder, *names):
    for token, name in enumerate(names):
        files.npy(folder, name, [[token]])


@given(
    st.sampled_from(["train", "training"]),
    st.sampled_from(HELD_OUT),
    st.sampled_from(["{}", "web_{}_00", "{}-1", "web.{}"]),
    st.sampled_from([str.lower, str.upper]),
)
def test_a_directory_and_a_glob_are_refused_by_the_same_words(tmp_path_factory, training, held_out, pattern, case):
    folder = tmp_path_factory.mktemp("splits")
    write(folder, *(case(pattern.format(word)) for word in (training, held_out)))
    for place in (folder, folder / "*.npy"):
        with pytest.raises(SchemaError, match="different purposes"):
            open_storage(place)
    assert sorted(tokens_in(open_storage(folder / "*"))) == [0, 1]


def test_ordinary_names_open(tmp_path):
    write(tmp_path, "train", *ORDINARY)
    for place in (tmp_path, tmp_path / "*.npy"):
        assert len(tokens_in(open_storage(place))) == 1 + len(ORDINARY)


def test_held_out_files_open_by_themselves(tmp_path):
    write(tmp_path, "holdout-0", "holdout-1")
    assert tokens_in(open_storage(tmp_path)) == tokens_in(open_storage(tmp_path / "*.npy")) == [0, 1]


def test_a_glob_is_refused_only_if_it_also_matches_training_data(tmp_path):
    for name in ("dev-docs", "web"):
        (tmp_path / name).mkdir()
        write(tmp_path / name, "part-0")
    assert tokens_in(open_storage(tmp_path / "**" / "*.npy")) == [0, 0]
    (tmp_path / "web").rename(tmp_path / "train")
    with pytest.raises(SchemaError, match="matches both .*train.* and .*dev-docs"):
        open_storage(tmp_path / "**" / "*.npy")


def test_a_glob_is_refused_for_a_file_that_is_named_only_as_held_out(tmp_path):
    write(tmp_path, "data", "val")
    with pytest.raises(SchemaError, match="matches both .*data.* and .*val"):
        open_storage(tmp_path / "*.npy")
    assert tokens_in(open_storage(tmp_path / "*")) == [0, 1]
