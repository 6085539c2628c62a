"""Columns, a selection and its checkpoint, as version 1 stored them. Never write the files under fixtures/ anew."""

import json
from pathlib import Path

import guideloom as gl

V1 = Path(__file__).parent / "fixtures" / "v1"


def test_columns_and_a_selection_open():
    selection = gl.open_storage(V1 / "some")
    assert selection.column("score").tolist() == [0.5, 0.2, 0.2, 0.6]
    assert selection.column("Größe").tolist() == ["5", None, None, "6"]
    assert gl.verify(V1 / "some") == []


def test_a_checkpoint_over_a_selection_goes_on():
    frozen = json.loads((V1 / "checkpoint.json").read_text())
    for selection in (gl.open_storage(V1 / "some"), gl.open_storage(V1 / "data").take([4, 1, 1, 5])):
        with gl.BatchLoader(
            gl.CausalLMDataset(selection, 4, shift_labels=True), local_batch_size=2, shuffle=True
        ) as loader:
            loader.load_state_dict(frozen["state"])
            assert [batch["input_ids"].tolist() for batch in loader] == frozen["batches"]
