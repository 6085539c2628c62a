"""Mixes that would repeat, lose or confuse data: no new run starts on them, and a stored run goes on."""

import shutil
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from support import token_storage

import guideloom as gl
from guideloom.views._stored import OpenStorageView

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def records(first, count):
    """Each record is four times its own number."""
    return [[number] * 4 for number in range(first, first + count)]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    return {name: token_storage(folder / name, [records(100 * n + 1, 40)]) for n, name in enumerate("abc")}


def windows(storage):
    return gl.CausalLMDataset(storage, 4, shift_labels=False)


def mix_of(num_samples=20, weights=None, **sources):
    options = {name: sources.pop(name) for name in ("seed", "max_passes") if name in sources}
    return gl.MixedDataset(sources, weights or dict.fromkeys(sources, 1), num_samples=num_samples, **options)


def numbers(view):
    return [int(sample["input_ids"][0]) for sample in view]


def first_batch(view, state=None):
    with gl.BatchLoader(view, local_batch_size=2) as loader:
        if state:
            loader.load_state_dict(state)
        return next(iter(loader))["input_ids"][:, 0].tolist()


def state_at(view, position):
    """Return the state that a run on the view would have stored there."""
    return gl.BatchLoader(view, local_batch_size=2).state_dict() | {"observation_offset": position}


def assert_only_a_stored_run_goes_on(view, message):
    with pytest.raises(ValueError, match=message):
        first_batch(view)
    with view.sync_reader() as reader:
        assert first_batch(view, state_at(view, 2)) == numbers(reader[2:4])


def test_two_mixes_may_not_share_data_under_any_name_or_seed(data, tmp_path):
    a, b, c = map(windows, data.values())
    shutil.copytree(data["a"].storage_dir, tmp_path / "copy")
    first = mix_of(a=a, b=b)
    alike = [
        a,
        a.map(dict),
        gl.Subset(a, [3, 5]),
        windows(data["a"].take([7, 8])),
        windows(gl.open_storage(tmp_path / "copy")),
    ]
    for same in alike:
        second = mix_of(other=same, c=c, seed=1)
        for joined in gl.ConcatDataset([first, second]), mix_of(x=first, y=second), mix_of(x=first, y=same):
            assert_only_a_stored_run_goes_on(joined, "Two mixes share a source.*Make one mix")
    shared = gl.SequenceDataset([{"input_ids": np.array([n])} for n in range(30)])
    assert_only_a_stored_run_goes_on(mix_of(x=mix_of(a=shared), y=mix_of(b=shared)), "both draw from a sequence")


def test_two_mixes_may_each_have_their_own_part_of_a_dataset(data):
    a, b = windows(data["a"]), windows(data["b"])
    whole = mix_of(a=a, num_samples=40)
    for one, other in [
        (mix_of(a=gl.Subset(a, range(20))), mix_of(a=gl.Subset(a, range(39, 19, -1)))),
        (mix_of(a=gl.Subset(a, slice(0, None, 2))), mix_of(a=gl.Subset(a, slice(1, None, 2)))),
        (mix_of(a=windows(data["a"].take(range(20)))), mix_of(a=windows(data["a"].take(range(20, 40))))),
        (gl.Subset(whole, range(20)), gl.Subset(whole, range(20, 40))),
        (mix_of(a=a), mix_of(weights={"a": 0, "b": 1}, a=a, b=b)),
    ]:
        assert len(set(numbers(gl.ConcatDataset([one, other])))) == 40


def test_a_weight_below_one_sample_is_refused(data):
    sources = {"a": windows(data["a"]), "b": windows(data["b"])}
    tiny, even = {"a": 0.99, "b": 0.01}, mix_of(**sources)
    for view, position in [
        (mix_of(weights=tiny, **sources), 0),
        (mix_of(weights=[(0, {"a": 1, "b": 1}), (16, tiny)], **sources), 16),
        (even.amend(8, weights=tiny), 8),
        (mix_of(100, tiny, **sources).amend(8, num_samples=20), 8),
    ]:
        assert_only_a_stored_run_goes_on(view, f"weight of source 'b' from position {position} on")
    late = even.amend(19, weights={"a": 3, "b": 1})  # One sample is left of this epoch, but later ones draw both.
    assert len(numbers(late)) == 20 and late.report(40)["b"].samples - late.report(20)["b"].samples == 5


def labelled(path, classes):
    storage = gl.StreamStorage(path, gl.StreamNumpyFormat([("label", "u2")]))
    with storage.sync_writer(attributes={"classes": {"label": classes}}) as writer:
        writer.extend(0, [{"label": [number]} for number in range(len(classes))])
    return gl.DocumentDataset(storage)


def test_labels_of_other_class_lists_must_be_renumbered(tmp_path):
    pets, birds = labelled(tmp_path / "pets", ["cat", "dog"]), labelled(tmp_path / "birds", ["cat", "owl"])
    for joined in mix_of(a=pets, b=birds), gl.ConcatDataset([pets, gl.Subset(birds, [1])]):
        with pytest.raises(ValueError, match="means 'dog' in the first and 'owl' in the second. Renumber"):
            joined[0]
    renumbered = birds.map(lambda record: {"label": 2 * record["label"]})
    more = labelled(tmp_path / "more", ["cat", "dog", "owl"])
    assert [int(each["label"][0]) for each in gl.ConcatDataset([pets, renumbered, more])] == [0, 1, 0, 2, 0, 1, 2]
    with pytest.warns(UserWarning, match="Their maps must renumber them"):
        len(gl.ConcatDataset([pets.map(dict), renumbered]))


def test_a_map_does_not_hide_another_shift(data):
    shifted = gl.CausalLMDataset(data["b"], 4, shift_labels=True)
    assert_only_a_stored_run_goes_on(mix_of(a=windows(data["a"]).map(dict), b=shifted), "differ in shift_labels")


def test_sources_must_agree_in_their_chat_template(tmp_path, data):
    def built(name, template):
        storage = gl.StreamStorage(tmp_path / name, gl.StreamNumpyFormat([("tokens", "u2")]))
        with storage.sync_writer(attributes={"chat_template": template}) as writer:
            writer.append(0, {"tokens": [len(name)] * 8})
        return windows(storage)

    with_tools = {"default": "{{ one }}", "tool_use": "{{ tools }}"}
    one, other, tools = built("one", "{{ one }}"), built("other", "{{ other }}"), built("with tools", with_tools)
    for joined in mix_of(a=one, b=other.map(dict)), gl.ConcatDataset([mix_of(a=windows(data["a"]), b=tools), other]):
        with pytest.raises(gl.SchemaError, match="different chat templates"):
            len(joined)
    with pytest.raises(gl.SchemaError, match="different chat templates"):
        len(mix_of(a=one).amend(4, add={"b": other}, weights={"a": 0, "b": 1}))
    with mix_of(a=windows(data["a"]), b=one, c=tools).map(dict).sync_reader() as reader:
        assert reader._opened.info.samples.chat_template == with_tools


def test_an_amendment_may_not_bring_data_that_the_mix_has(data, tmp_path):
    a, mix = windows(data["a"]), mix_of(a=windows(data["a"]), b=windows(data["b"]))
    gl.merge([data["c"].storage_dir, data["a"].storage_dir], tmp_path / "merged")
    for again in a, windows(data["a"].take([3])), gl.Subset(a, range(5)), windows(gl.open_storage(tmp_path / "merged")):
        added = {"add": {"c": again}, "weights": {"a": 1, "b": 1, "c": 1}}
        for change in {"append": {"a": again}}, {"append": {"b": again}}, added:
            assert_only_a_stored_run_goes_on(mix.amend(4, **change), "had already in source 'a'.*allow_repeats=True")
            assert len(numbers(mix.amend(4, **change, allow_repeats=True))) == 20


def test_other_parts_of_a_dataset_can_be_appended(data):
    a = windows(data["a"])
    for cut in (lambda part: gl.Subset(a, part)), (lambda part: windows(data["a"].take(part))):
        mix = mix_of(40, a=cut(range(0, 40, 4)))
        for first in 1, 2, 3:
            mix = mix.amend(2 * first, append={"a": cut(range(first, 40, 4))})
        assert sorted(numbers(mix)) == list(range(1, 41))


@pytest.mark.parametrize(
    "make",
    [
        windows,
        gl.DocumentDataset,
        lambda storage: gl.StreamDataset(storage, 4),
        lambda storage: gl.PaddedDataset(storage, 4, shift_labels=False),
        lambda storage: gl.PackedDataset(storage, 8, shift_labels=False),
    ],
)
def test_the_unread_records_of_a_stopped_source_can_be_added(data, make):
    mix = mix_of(a=make(data["a"]), b=make(data["b"]))
    with mix.sync_reader() as reader:
        read = {part.record for at in range(12) for part in reader.trace(at) if part.path == data["a"].storage_dir}
    unread = sorted({*range(40)} - read)

    def replaced(chosen, old_weight=0):
        return mix.amend(12, add={"rest": make(data["a"].take(chosen))}, weights={"a": old_weight, "b": 1, "rest": 1})

    assert len(list(replaced(unread))) == 20
    revived = replaced(unread).amend(14, weights={"a": 1, "b": 1, "rest": 1})
    for view in replaced([min(read), *unread]), replaced(unread, old_weight=1), revived:
        with pytest.raises(ValueError, match="had already in source 'a'"):
            view[0]


def test_what_is_appended_to_a_mapped_source_must_be_mapped(data):
    mix = mix_of(a=windows(data["a"]).map(dict))
    assert_only_a_stored_run_goes_on(mix.amend(4, append={"a": windows(data["b"])}), "does not inherit the map")
    assert len(numbers(mix.amend(4, append={"a": windows(data["b"]).map(dict)}))) == 20


def test_numbers_to_exclude_must_leave_no_doubt_of_their_dataset(data):
    mix = mix_of(80, a=windows(data["a"])).amend(0, exclude={"a": [0]}).amend(0, append={"a": windows(data["b"])})
    assert_only_a_stored_run_goes_on(mix.amend(0, exclude={"a": [1]}), "reads both .* Say which you mean")
    drawn = numbers(mix.amend(0, exclude={"a": data["b"].take([1])}))
    assert sorted(drawn) == [0, 0, *range(2, 41), 101, *range(103, 141)]


def test_a_restored_run_keeps_its_old_flaws_but_takes_no_new_one(data):
    a, b = windows(data["a"]), windows(data["b"].take(range(10, 30)))
    stored = mix_of(a=a, b=b).amend(2, append={"a": a}).amend(8, exclude={"b": [0]})
    state = state_at(stored, 6)
    assert first_batch(stored.amend(8, skip=1), state) == first_batch(stored, state)
    for change, message in [
        ({"append": {"b": b}}, "had already"),
        ({"exclude": {"b": [1]}}, "has record 1,"),
        ({"weights": {"a": 99, "b": 1}}, "worth less than one"),
    ]:
        with pytest.raises(ValueError, match=message):
            first_batch(stored.amend(10, **change).map(dict), state)


@pytest.mark.parametrize("how", ["grown", "rebuilt"])
@pytest.mark.parametrize("as_selection", [False, True])
def test_an_exclusion_is_refused_once_its_dataset_has_changed(tmp_path, how, as_selection):
    storage = token_storage(tmp_path / "data", [records(1, 20)])
    mix = mix_of(a=windows(storage)).amend(0, exclude={"a": storage.take([0, 1]) if as_selection else [0, 1]})
    if how == "rebuilt":
        shutil.rmtree(tmp_path / "data")
        token_storage(tmp_path / "data", [records(1, 20)[::-1]])
    else:
        with storage.sync_writer() as writer:
            writer.append(1, {"tokens": [99] * 4})
    with pytest.raises(gl.SelectionError, match="source 'a' has changed since records were excluded"):
        first_batch(mix)


def test_a_saved_recipe_excludes_the_same_records_after_a_move_and_is_refused_after_a_rebuild(tmp_path):
    storage = token_storage(tmp_path / "here" / "data", [records(1, 20)])
    gl.save_recipe(mix_of(a=windows(storage)).amend(0, exclude={"a": [0, 1]}), tmp_path / "here" / "run.json")
    moved = (tmp_path / "here").rename(tmp_path / "there")
    assert sorted(numbers(gl.load_recipe(moved / "run.json"))) == [0, 0, *range(3, 21)]
    shutil.rmtree(moved / "data")
    token_storage(moved / "data", [records(1, 20)[::-1]])
    with pytest.raises(gl.RecipeError, match="numbers may mean other records"):
        gl.load_recipe(moved / "run.json")


def test_max_passes_holds_through_nested_mixes(data):
    a, b = windows(data["a"]), windows(data["b"])
    capped, free = mix_of(40, a=a, max_passes=2), mix_of(400, a=a)
    assert len(mix_of(160, inner=capped, b=b)) == 160
    assert len(mix_of(160, inner=mix_of(4, a=a), b=b, max_passes=2)) == 160  # Its many epochs repeat nothing.
    for outer in [
        mix_of(240, inner=capped, b=b),
        mix_of(120, inner=capped.map(dict)),
        mix_of(120, inner=gl.Subset(capped, slice(None))),
        mix_of(120, inner=gl.ConcatDataset([capped])),
        mix_of(120, inner=free, max_passes=2),
    ]:
        with pytest.raises(ValueError, match="3.000 passes over source 'a', and max_passes is 2"):
            len(outer)


@pytest.mark.parametrize("wrap", [lambda mix: mix, lambda mix: mix.map(dict), lambda mix: gl.ConcatDataset([mix])])
def test_max_passes_holds_through_a_loaders_epochs(data, wrap):
    view = wrap(mix_of(20, a=windows(data["a"].take(range(30))), max_passes=2))
    with gl.BatchLoader(view, local_batch_size=20) as loader:
        assert [len(list(loader)) for _ in range(3)] == [1, 1, 1]
        with pytest.raises(ValueError, match="2.667 passes"):
            next(iter(loader))


def test_opening_grows_in_proportion_to_the_amendments(tmp_path):
    storage = token_storage(tmp_path / "data", [records(1, 4000)])

    def opened(count):
        mix = mix_of(1000, a=windows(storage.take(range(100))))
        for n in range(1, count):
            own = range(100 * n, 100 * n + 100)
            mix = mix.amend(n, append={"a": windows(storage.take(own))}).amend(n, exclude={"a": own[:50]})
        with mix.sync_reader() as reader:
            assert not any(number > 100 and (number - 1) % 100 < 50 for number in numbers(reader[count:]))
            return sum(isinstance(view, OpenStorageView) for view in reader._opened.walk())

    assert opened(20) <= 2 * 20


def test_exclusions_share_their_memory(tmp_path):
    np.tile(np.array([1, 0], "u2"), 40_000).tofile(tmp_path / "tokens.bin")
    gl.convert(tmp_path / "tokens.bin", tmp_path / "data", dtype="uint16", eos_id=0)
    mix = mix_of(a=windows(gl.open_storage(tmp_path / "data"))).amend(0, exclude={"a": np.arange(20, 40_000)})
    for n in range(20):
        mix = mix.amend(n, exclude={"a": [n]})
    tracemalloc.start()
    with mix.sync_reader():
        held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < 10 * 8 * 40_000  # A list for each amendment would take 21 times the records' numbers.


def test_a_url_in_the_place_of_a_storage_shows_no_password():
    with pytest.raises(TypeError, match="Try open_storage") as caught:
        windows("https://me:hunter2@127.0.0.1/data")
    assert "hunter2" not in str(caught.value)


def test_a_subset_of_one_sample_takes_any_step(data):
    assert numbers(gl.Subset(windows(data["a"]), slice(2, 5, 10**25))) == [3]


@pytest.mark.parametrize("first", [1, -9], ids=["grown at its end", "grown at its start"])
def test_a_corpus_that_has_grown_and_was_built_again_is_not_new(tmp_path, first):
    old = token_storage(tmp_path / "old", [records(101, 200)])
    grown = token_storage(tmp_path / "grown", [records(100 + first, 210)])
    mix = mix_of(web=gl.train_validation_split(windows(old), 0.1)[0])
    with pytest.raises(ValueError, match=r"documents of .*grown that the mix had already from .*old"):
        first_batch(mix.amend(2, append={"web": windows(grown)}), state_at(mix, 2))
    assert_only_a_stored_run_goes_on(mix.amend(2, append={"web": windows(grown)}), "had already")
    new_ones = grown.take(range(200, 210) if first == 1 else range(10))
    assert first_batch(mix.amend(2, append={"web": windows(new_ones)}), state_at(mix, 2))
    assert first_batch(mix.amend(2, append={"web": windows(grown)}, allow_repeats=True), state_at(mix, 2))


def test_a_few_documents_in_common_do_not_make_data_old(data, tmp_path):
    crawl = token_storage(tmp_path / "crawl", [records(1, 3) + records(500, 40)])
    assert first_batch(mix_of(a=windows(data["a"])).amend(2, append={"a": windows(crawl)}))


def test_a_mask_over_a_selection_is_no_exclusion(data):
    with pytest.raises(ValueError, match=r"10 booleans.* 40 records.*selection\.take\(mask\)"):
        mix_of(a=windows(data["a"].take(range(10)))).amend(2, exclude={"a": np.ones(10, bool)})


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_mix_is_restored_whether_or_not_its_loader_shuffles(data, shuffle):
    mix = mix_of(a=windows(data["a"]), b=windows(data["b"]))
    before, after = (gl.BatchLoader(mix, local_batch_size=2, shuffle=each) for each in (shuffle, not shuffle))
    next(batches := iter(before))
    after.load_state_dict(before.state_dict())
    assert [batch["input_ids"].tolist() for batch in after] == [batch["input_ids"].tolist() for batch in batches]


def test_replace_checks_sources_as_amend_does(data):
    mix = mix_of(a=windows(data["a"])).amend(4, exclude={"a": [1]})
    mix = mix.amend(8, add={"b": windows(data["b"])}, weights={"a": 1, "b": 1})
    assert replace(mix, sources={name: windows(data[name]) for name in "ab"}) == mix
    with pytest.raises(ValueError, match="source 'a' has a PaddedDataset"):
        replace(mix, sources=mix.sources | {"a": gl.PaddedDataset(data["a"], 4, shift_labels=False)})
