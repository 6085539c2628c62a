"""`view.describe()`."""

import json
import pickle
from dataclasses import replace

import pytest
from support import cli, token_storage

import guideloom as gl


@pytest.fixture(scope="module")
def storages(tmp_path_factory):
    folder = tmp_path_factory.mktemp("summed")
    return [
        token_storage(folder / name, [[range(at, at + 16) for at in range(start, start + 8)]])
        for name, start in (("web", 0), ("code", 100), ("more", 200))
    ]


def windows(storage, length=4):
    return gl.CausalLMDataset(storage, length, shift_labels=False)


def test_an_amended_run_is_what_inspect_prints(storages, tmp_path):
    web, code, more = storages
    sources = {"web": windows(web), "code": windows(code.take(range(4)))}
    mix = gl.MixedDataset(sources, {"web": 3, "code": 1}, num_samples=24, seed=7, max_sequence_length=8)
    mix = mix.amend(8, append={"web": windows(more)}, exclude={"code": [1]}).amend(16, sequence_length=8)
    summary = mix.describe()
    stages = [(stage.start, stage.sequence_length, stage.amended, stage.share("web")) for stage in summary.stages]
    assert stages == [(0, 4, [], 0.75), (8, 4, ["append", "exclude"], 0.75), (16, 8, ["sequence_length"], 0.75)]
    assert (summary.tokens, summary.sources["code"].tokens, summary.seed) == (
        sum(len(each["labels"]) for each in mix),
        32,
        7,
    )
    assert summary.datasets == [code.storage_dir, web.storage_dir, more.storage_dir]
    views = [(each.name, each.settings["sequence_length"], each.chosen_by) for each in summary.tree.children]
    assert sorted(views, key=str) == [
        ("code", 4, "take"),
        ("code", 8, "take"),
        *[("web", 4, None)] * 2,
        *[("web", 8, None)] * 2,
    ]
    assert mix.describe(10).later_amendments == [16] and mix.describe(0).stages == []
    assert pickle.loads(pickle.dumps(summary)) == summary
    gl.save_recipe(mix, tmp_path / "run.json")
    summary = replace(gl.load_recipe(tmp_path / "run.json").describe(), path="run.json")
    assert f"{summary}\n" == cli("inspect", "run.json", cwd=tmp_path).stdout
    assert summary.to_dict() == json.loads(cli("inspect", "run.json", "--json", cwd=tmp_path).stdout)


def test_the_tree_of_views(storages):
    def never(sample):
        raise AssertionError

    web = storages[0]
    view = gl.ConcatDataset([gl.Subset(windows(web), range(3)).map(never, name="<b>"), gl.SequenceDataset([1, 2])])
    summary = view.describe()
    assert (summary.samples, summary.tokens, summary.seed, summary.stages) == (5, None, None, [])
    assert str(summary).splitlines()[-5:] == [
        "ConcatDataset(), 5 samples",
        "  views[0]: map(name='<b>'), 3 samples",
        "    Subset(indices={'start': 0, 'stop': 3, 'step': 1}), 3 samples",
        "      CausalLMDataset(sequence_length=4, shift_labels=False, document_masking=False), 32 samples of "
        + web.storage_dir,
        "  views[1]: SequenceDataset(), 2 samples",
    ]
    assert "&lt;b&gt;" in summary._repr_html_() and "<b>" not in summary._repr_html_()


def test_sources_of_different_lengths_count_their_own_tokens(storages):
    sources = {"<i>\x1b": windows(storages[0], 4).map(dict), "long": windows(storages[1], 8).map(dict)}
    summary = gl.MixedDataset(sources, dict.fromkeys(sources, 1), num_samples=10).describe()
    assert [source.tokens for source in summary.sources.values()] == [20, 40]
    html = summary._repr_html_()
    assert "&lt;i&gt;" in html and "50.0%" in html and "<i>" not in html and "\x1b" not in html + str(summary)


def test_a_view_with_a_flaw_can_be_looked_at(tmp_path):
    gl.corpus.build(iter([{"prompt": "Two and two?", "completion": " Four."}]), tmp_path, schema="prompt-completion")
    view = windows(gl.open_storage(tmp_path))
    assert "No new run can start on this view" in str(view.describe()) and len(view.describe().flaws) == 1
    assert view.explain(view.find("Four")[0].positions[0]).documents[0].text == " Fou"


@pytest.mark.parametrize("overflow", [None, "truncate_all"])
def test_overflow_is_shown_as_it_was_given(tmp_path, overflow):
    gl.corpus.build(iter([{"prompt": "Two and two?", "completion": " Four."}]), tmp_path, schema="prompt-completion")
    summary = gl.PackedDataset(gl.open_storage(tmp_path), 32, shift_labels=False, overflow=overflow).describe()
    assert summary.tree.settings.get("overflow") == overflow
    assert str(summary).count("PackedDataset") == 1 and "'split'" not in str(summary)
