"""A refused restore names just what differs, by its path."""

import json
import shutil
from fractions import Fraction

import pytest
from states_support import outcome, version_1_state
from support import token_storage

import guideloom as gl
from guideloom.views.states import _tree, notes_of

NAMES = ("web", "code", "math")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    records = {
        name: [range(100 * n + 5 * r, 100 * n + 5 * r + 5) for r in range(8 + n)] for n, name in enumerate(NAMES)
    }
    return {name: token_storage(folder / name, [own]) for name, own in records.items()}


def windows(storage, length=4):
    return gl.CausalLMDataset(storage, length, shift_labels=True)


def numbers(first):
    return gl.SequenceDataset(range(first, first + 10))


def mix(weights=None, *, num_samples=600, seed=0, **sources):
    sources = sources or {name: numbers(100 * n) for n, name in enumerate(NAMES)}
    return gl.MixedDataset(sources, weights or dict.fromkeys(sources, 1), num_samples=num_samples, seed=seed)


def changes(saved, current, state_of=lambda view: gl.BatchLoader(view).state_dict()):
    """Return what the refusal lists, for a state of the second epoch."""
    result, message = outcome(state_of(saved) | {"epoch": 1}, current)
    assert result == "refused"
    return message.removeprefix("The state belongs to other data or settings: ").partition(". Change them back")[0]


def test_a_setting_is_named_with_its_path_and_without_what_follows_from_it(data):
    def nested(length):
        part = gl.Subset(windows(data["code"], length), slice(1, None)).map(dict)
        inner = mix(code=gl.ConcatDataset([windows(data["math"]), part]), web=windows(data["web"]))
        return mix(inner=inner, more=windows(data["web"]))

    flat = [mix(web=windows(data["web"]), code=windows(data["code"], length).map(dict)) for length in (4, 2)]
    assert changes(*flat) == "source 'code': sequence_length was 4 and is now 2"
    path = "source 'inner' > source 'code' > views[1]"
    assert changes(nested(4), nested(2)) == f"{path}: sequence_length was 4 and is now 2"
    assert changes(windows(data["web"]), windows(data["web"], 2)) == "sequence_length was 4 and is now 2"


@pytest.mark.parametrize(
    ("weights", "expected"),
    [
        ({"web": 1, "code": 2, "math": 1}, "source 'code': weight was 33.3333% and is now 50%"),
        ({"web": 1, "code": 1, "math": 0}, "source 'math': weight was 33.3333% and is now 0%"),
        (
            {"web": 2, "code": 3, "math": 1},
            "source 'code': weight was 33.3333% and is now 50%; source 'math': weight was 33.3333% and is now 16.6667%",
        ),
        ([(0, dict.fromkeys(NAMES, 1)), (300, {"web": 1})], "the stage at position 300 is new"),
    ],
)
def test_the_source_whose_weight_changed_is_named(weights, expected):
    assert changes(mix(), mix(weights)) == f"{expected} (to change weights or stages from here on, use amend)"


def test_weights_that_give_the_same_counts_are_the_same_mix():
    state = gl.BatchLoader(mix()).state_dict()
    assert outcome(state, mix({"web": 0.3333, "code": 0.3333, "math": 0.3334}))[0] == "restored"
    assert gl.BatchLoader(mix(dict.fromkeys(NAMES, Fraction(1, 7)))).state_dict() == state


@pytest.mark.parametrize("amendment", [{"num_samples": 400}, {"skip": 15}])
def test_weights_count_exactly_where_an_amendment_deals_by_them_again(amendment):
    def staged(web):
        stages = [(0, {"web": 1}), (16, {"web": web, "code": 100 - web})]
        return mix(stages, num_samples=20, web=numbers(0), code=numbers(100))

    assert outcome(gl.BatchLoader(staged(50)).state_dict(), staged(60))[0] == "restored"
    saved, current = (staged(web).amend(4, **amendment) for web in (50, 60))
    assert list(saved) != list(current)
    assert "source 'web': weight in the stage at position 16 was 50% and is now 60%" in changes(saved, current)


def test_independent_changes_are_all_named():
    other = mix(web=numbers(0), code=numbers(7), math=numbers(200), seed=1, num_samples=900)
    assert changes(mix(), other) == (
        "source 'code' has other data; num_samples was 600 and is now 900 (to extend a mix, use amend); "
        "seed was 0 and is now 1"
    )


def test_sources_that_moved():
    a, b, c = map(numbers, (0, 100, 200))
    assert changes(mix({"x": 1, "y": 2, "z": 4}, x=a, y=b, z=c), mix({"x": 2, "y": 1, "z": 4}, x=b, y=a, z=c)) == (
        "source 'x' and source 'y' have changed places (in a config, the order of `shards` counts)"
    )
    assert changes(mix(x=a, y=b), mix(x=b)).startswith("source 'x' is gone (to stop drawing from it, amend its weight")
    assert changes(gl.ConcatDataset([a, b, c]), gl.ConcatDataset([b, c])) == "views[0] is gone"
    assert changes(a.map(abs, name="1").map(abs, name="2"), a.map(abs, name="2").map(abs, name="1")) == (
        "the maps and subsets are applied in another order"
    )


def test_a_nested_mix_is_not_told_to_use_amend():
    assert changes(mix(inner=mix()), mix(inner=mix(num_samples=900))) == (
        "source 'inner': num_samples was 600 and is now 900"
    )


def test_what_differs_in_an_amendment(data):
    def amended(length=4, appended="math", **change):
        first = gl.MixedDataset(
            {"web": windows(data["web"], length)}, {"web": 1}, num_samples=40, max_sequence_length=8
        )
        return first.amend(8, append={"web": windows(data[appended], length)}, **change)

    at = "the amendment at position 8"
    assert changes(amended(), amended(appended="code")) == (
        f"{at} > appended to source 'web' has other data: 12 samples then, and 11 now"
    )
    assert changes(amended(), amended(2)) == "source 'web': sequence_length was 4 and is now 2"
    assert changes(amended(sequence_length=2), amended(sequence_length=8)) == (
        f"{at} has other settings: sequence_length was 2 and is now 8"
    )
    excluding = [amended(exclude={"web": data["web"].take(records)}) for records in ([1], [2], [1, 2])]
    assert changes(*excluding[:2]) == f"{at} > source 'web': exclude has other records"
    assert changes(*excluding[1:]) == f"{at} > source 'web': exclude had 1 records and now has 2"
    assert changes(amended(), amended(weights={"web": 1})) == f"{at} has other settings: it now also sets weights"


@pytest.mark.parametrize("state_of", [lambda view: gl.BatchLoader(view).state_dict(), version_1_state], ids=["2", "1"])
@pytest.mark.parametrize("name", ["x amended at 5 to 0123456789abcdef", 'it\'s "{a}" [rows=1] {', "", "\ud800\n"])
def test_a_name_is_just_a_name(name, state_of):
    view = mix(**{name: numbers(0)}).map(abs, name=name)
    assert outcome(json.loads(json.dumps(state_of(view))), view)[0] == "restored"
    for saved, current in (view, mix(**{name: numbers(0)})), (mix(**{name: numbers(0)}), view):
        listed = changes(saved, current, state_of)
        assert "map" in listed and "position" not in listed
    assert repr(name) in changes(view, mix(**{name: numbers(1)}).map(abs, name=name), state_of)


def test_a_subset_of_a_sequence_that_has_grown_restores():
    class Growing(list):
        """A class of the user's own is known by its length alone."""

    short, long = (gl.SequenceDataset(Growing(range(length))) for length in (10, 20))
    assert outcome(gl.BatchLoader(gl.Subset(short, range(5))).state_dict(), gl.Subset(long, range(5)))[0] == "restored"
    assert changes(short, long) == "num_samples was 10 and is now 20"
    assert changes(mix(own=short), mix(own=long)) == "source 'own' has other data: 10 samples then, and 20 now"


def test_a_recipe_a_copy_and_explicit_defaults_give_the_same_state(data, tmp_path):
    shutil.copytree(data["web"].storage_dir, tmp_path / "copy")
    recipe = {"version": 2, "sources": {"web": "copy"}, "weights": {"web": 0.5}, "num_samples": 600}
    recipe |= {
        "view": "packed",
        "sequence_length": 4,
        "shift_labels": True,
        "overflow": "split",
        "pad_id": 0,
        "seed": 0,
    }
    (tmp_path / "run.json").write_text(json.dumps(recipe))
    in_python = mix(web=gl.PackedDataset(data["web"], 4, shift_labels=True))
    assert gl.BatchLoader(gl.load_recipe(tmp_path / "run.json")).state_dict() == gl.BatchLoader(in_python).state_dict()


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[:-9],
        lambda text: text.replace('"seed":0', '"seed":1'),
        lambda text: text.replace("0.33333333", "0.5"),
        lambda text: text.replace('"notes":{}', '"notes":{"group_size":2}'),
        lambda text: text.replace('"views"', '"more":1,"views"'),
        lambda _: "MixedDataset(num_samples=600)",
        lambda _: "[" * 10**5,
        lambda _: "null",
        lambda _: "{}",
    ],
)
def test_a_damaged_view_is_refused(damage):
    state = gl.BatchLoader(mix()).state_dict()
    state["view"] = damage(state["view"])
    for strict in True, False:
        with pytest.raises(gl.CheckpointError, match="view is damaged"):
            gl.BatchLoader(mix()).load_state_dict(state, strict)
    with pytest.raises(gl.CheckpointError, match="view is damaged"):
        mix().amend(state, skip=1)


def test_entries_that_disagree_with_the_tree_are_refused():
    state = gl.BatchLoader(mix()).state_dict()
    assert "data_fingerprint was 'x'" in outcome(state | {"data_fingerprint": "x"}, mix())[1]
    assert "num_samples was 5" in outcome(state | {"num_samples": 5}, mix())[1]


def test_a_stream_and_a_sequence_refuse_each_others_states():
    class Stream:
        def __iter__(self):
            return iter(["a", "b"])

    stream, sequence = gl.DataPipeline(Stream(), "bytes"), gl.DataPipeline(["a", "b"], "bytes")
    with pytest.raises(gl.CheckpointError, match="settings: the source was a stream, and now has random access\\."):
        sequence.load_state_dict(stream.state_dict())
    with pytest.raises(gl.CheckpointError, match="settings: the source had random access, and is now a stream\\."):
        stream.load_state_dict(sequence.state_dict())


def test_the_tree_is_written_once(monkeypatch):
    loader = gl.BatchLoader(mix())
    first = loader.state_dict()
    monkeypatch.setattr(_tree, "json", None)
    next(iter(loader))
    assert loader.state_dict()["view"] is first["view"]


@pytest.mark.slow
def test_ten_thousand_sources():
    def wide(changed):
        sources = {f"source-{n:05}": numbers(10 * n + (n in changed)) for n in range(10_000)}
        return mix(num_samples=10**6, **sources)

    view = wide(())
    state = iter(gl.data.DataLoader(view)).get_state()
    assert len(state) < 10**6
    iter(gl.data.DataLoader(view)).set_state(state)
    listed = changes(view, wide(range(7_000, 10_000)))
    assert listed.startswith("source 'source-07000' has other data; ") and listed.endswith("; and more")
    assert len(listed) < 500


def test_deep_and_shared_trees():
    def shared(first):
        view = numbers(first)
        for _ in range(7):
            view = gl.ConcatDataset([view, view])
        return view

    def deep(first):
        view = numbers(first)
        for _ in range(100):
            view = gl.ConcatDataset([view.map(abs, name="level")])
        return view

    assert len(gl.BatchLoader(shared(0)).state_dict()["view"]) < 1000
    assert changes(shared(0), shared(1)).endswith("] has other data; and more")
    assert changes(deep(0), deep(1)) == " > ".join(100 * ["views[0]"]) + " has other data"


def test_a_state_of_version_1_names_what_its_text_can_and_is_saved_as_version_2(data):
    view = windows(data["web"])
    assert changes(view, windows(data["web"], 2), version_1_state) == "sequence_length was 4 and is now 2"
    assert changes(mix(), mix(seed=1), version_1_state) == "seed was 0 and is now 1"
    assert "other weights" in changes(mix(), mix({"web": 1, "code": 2, "math": 1}), version_1_state)
    assert "changed places" in changes(
        mix(a=numbers(0), b=numbers(100)), mix(a=numbers(100), b=numbers(0)), version_1_state
    )
    loader = gl.BatchLoader(view)
    loader.load_state_dict(version_1_state(view))
    assert loader.state_dict() == gl.BatchLoader(view).state_dict() and loader.state_dict()["version"] == 2


def test_a_recipes_state_of_version_1_names_the_source(data):
    def state_of(view):
        text = "CausalLMDataset(sequence_length=4, shift_labels=True, document_masking=False)"
        listed = {name: [text, version_1_state(windows(data[name]))["data_fingerprint"][:12], 9] for name in ["web"]}
        state = version_1_state(view)
        return state | {"data_fingerprint": f"{state['data_fingerprint']} {json.dumps(listed)}"}

    saved = mix(web=windows(data["web"]))
    assert outcome(state_of(saved), saved)[0] == "restored"
    assert (
        changes(saved, mix(web=windows(data["web"], 2)), state_of) == "source 'web': sequence_length was 4 and is now 2"
    )
    assert changes(saved, mix(web=windows(data["code"])), state_of) == (
        "source 'web' has other data: 9 samples then, and 11 now"
    )


def test_the_notes_of_a_state_of_version_1_are_read():
    class Wrapper:
        def __init__(self, first):
            self.view = numbers(first)

        def __len__(self):
            return 10

        def __getitem__(self, index):
            return self.view[index]

    def wrapped(first):
        return mix(a=gl.SequenceDataset(Wrapper(first)).map(abs), b=numbers(100)).amend(5, skip=1)

    def state_of(view):
        state = version_1_state(view)
        state["data_fingerprint"] += " [rows=c4dedd35e8ff283bdeca933cba186dbc] [global_batch=6]"
        return state

    assert outcome(state_of(wrapped(0)), wrapped(0))[0] == "restored"
    assert "has other rows" in changes(wrapped(0), wrapped(1), state_of)
    assert notes_of(state_of(wrapped(0))).global_batch == 6


def test_a_stored_state_of_version_2_stays_valid():
    tree = (
        '{"checksum":"8451715044701f74","notes":{},"kinds":[["SequenceDataset",{}],'
        '["Subset",{"indices":{"start":0,"step":1,"stop":8}}],["map",{"name":"v1"}],'
        '["MixedDataset",{"num_samples":16,"seed":0,"stages":[[0,{"a":0.75,"b":0.25}]],"weights":"a68207d245c126e7"}],'
        '["add",{}],["Amendment",{"at":2,"skip":1,"stages":[[2,{"a":0.5,"c":0.5}]]}],["Amended",{}]],'
        '"views":[[0,10,"c845827ca87911c3"],[1,8,"",{"":0}],[2,8,"",{"":1}],[0,10,"b52367928966f388"],'
        '[3,16,"",{"a":2,"b":3}],[0,10,"d6f57d559578fa72"],[4,0,"",{"c":5}],[5,0,"08589a63260a1e78",{"add":6}],'
        '[6,16,"",{"":4,"amendments[0]":7}]]}'
    )
    state = {"version": 2, "epoch": 0, "observation_offset": 4, "shuffle": False, "order": "sequential"}
    state |= {"shuffle_seed": 0, "drop_last": True, "view": tree, "num_samples": 16}
    state |= {"data_fingerprint": "b67e52ce4c30799457fb139e2b713b68"}
    first = mix({"a": 3, "b": 1}, num_samples=16, a=gl.Subset(numbers(0), range(8)).map(abs, name="v1"), b=numbers(10))
    view = first.amend(2, add={"c": numbers(20)}, weights={"a": 1, "b": 0, "c": 1}, skip=1)
    loader = gl.BatchLoader(view, local_batch_size=4)
    loader.load_state_dict(state)
    assert loader.state_dict() == state
    assert next(iter(loader)).tolist() == [29, 5, 1, 26]


def test_what_a_state_has_no_key_for_is_in_its_notes(data):
    padded = mix(web=gl.PaddedDataset(data["web"], 8, shift_labels=True))
    grouped = gl.BatchLoader(padded, local_batch_size=6, shuffle=gl.LengthGrouped()).state_dict()
    assert json.loads(grouped["view"])["notes"] == {"group_size": 6}
    for state in grouped | {"order": "?"}, version_1_state(padded, local_batch_size=6, shuffle=gl.LengthGrouped()):
        with pytest.raises(gl.CheckpointError, match="grouped by length"):
            padded.amend(state, skip=1)

    records = gl.data.DataLoader(mix(), num_epochs=2)
    records.sampler.set_epoch(3)
    state = json.loads(iter(records).get_state())
    assert json.loads(state["view"])["notes"] == {"pass_number": 3}
    for each in state | {"order": "?"}, state | {"version": 1, "view": version_1_state(mix())["view"]}:
        assert mix().amend(json.dumps(each).encode(), skip=1).amendments[0].at == 3 * 2 * 600
