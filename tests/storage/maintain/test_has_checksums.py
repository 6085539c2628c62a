"""`verify` says whether a changed token would have shown."""

import numpy as np
import pytest
from support import cli, token_storage

import guideloom as gl


@pytest.mark.parametrize("is_ours", [True, False])
def test_only_our_own_files_have_checksums_and_a_selection_goes_by_its_dataset(tmp_path, is_ours):
    path = tmp_path / "tokens.npy"
    if is_ours:
        token_storage(path, [[[1, 2], [3, 4]]])
    else:
        np.save(path, np.ones((2, 2), "u2"))
    gl.open_storage(path).take([1]).save(tmp_path / "chosen")
    for checked in (path, tmp_path / "chosen"):
        problems = gl.verify(checked)
        assert (problems, problems.has_checksums) == ([], is_ours)
        assert ("have no checksums" in cli("verify", checked).stdout) != is_ours
