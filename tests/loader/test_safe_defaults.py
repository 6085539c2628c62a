"""What a loader does when it is told nothing: no sample is lost or repeated, or the run is refused."""

import json
from itertools import islice

import numpy as np
import pytest

import guideloom as gl
from guideloom.data import DataLoader, RandomMap


def flat(batches):
    return [int(value) for batch in batches for value in np.ravel(batch)]


def mix(length=42, **options):
    rows = gl.SequenceDataset([np.array([n]) for n in range(42)])
    return gl.MixedDataset({"rows": rows}, {"rows": 1}, num_samples=length, **options)


class Stream:
    passes = 0

    def __iter__(self):
        self.passes += 1
        return ([n] for n in range(42))


def restored(loader, state):
    loader.load_state_dict(json.loads(json.dumps(state)))
    return loader


TRAINING = {
    "shuffled": lambda: gl.BatchLoader(range(42), local_batch_size=3, shuffle=True),
    "by blocks": lambda: gl.BatchLoader(range(42), local_batch_size=3, shuffle=gl.BlockShuffle(4, 2), prefetch=4),
    "mix": lambda: gl.BatchLoader(mix(), local_batch_size=3),
    "pipeline": lambda: gl.DataPipeline(list(Stream()), batch_size=3, max_length=1, shuffle_buffer=9),
    "pipeline of a mix": lambda: gl.DataPipeline(mix(), batch_size=3, max_length=1),
    "pipeline of a stream": lambda: gl.DataPipeline(Stream(), batch_size=3, max_length=1, shuffle_buffer=9),
}
every_training_loader = pytest.mark.parametrize("make", TRAINING.values(), ids=TRAINING)


@every_training_loader
def test_stretches_of_training_go_on_and_only_the_first_can_be_a_peek(make):
    order, loader = flat(make()), make()
    assert flat(islice(loader, 1)) == order[:3]
    seen = [value for steps in (4, 1, 1, 3) for value in flat(islice(loader, steps))]
    loader.close()
    assert seen + flat(loader) == order


@every_training_loader
def test_setting_an_epoch_that_is_partly_read_must_say_whether_it_begins_again(make):
    order, loader = flat(make()), make()
    list(islice(loader, 2))
    loader.set_epoch(0)
    with pytest.raises(ValueError, match=r"partly read.*set_epoch\(0, restart=True\)"):
        iter(loader)
    loader.set_epoch(0, restart=True)
    batches = iter(loader)
    seen = flat(islice(batches, 2))
    loader.set_epoch(0)  # Within a loop, it changes nothing.
    assert seen + flat(islice(batches, 2)) + flat(loader) == order


def test_a_stream_is_read_once_however_many_stretches_there_are():
    pipeline = gl.DataPipeline(stream := Stream(), batch_size=3, max_length=1, shuffle_buffer=9)
    assert len({value for _ in range(7) for value in flat(islice(pipeline, 2))}) == 42
    assert stream.passes == 1


def test_an_unshuffled_loader_gives_the_same_first_batches_every_time():
    loader = gl.BatchLoader(range(42), local_batch_size=3)
    assert flat(islice(loader, 2)) == flat(islice(loader, 2)) == list(range(6))


def test_only_a_shuffled_order_or_a_mix_drops_its_last_samples():
    assert flat(gl.BatchLoader(range(42), local_batch_size=4)) == list(range(42))
    assert len(flat(gl.BatchLoader(gl.Subset(mix(), range(41)), local_batch_size=4))) == 41
    assert len(flat(gl.BatchLoader(range(42), local_batch_size=4, shuffle=True))) == 40
    assert len(flat(gl.BatchLoader(mix(), local_batch_size=4))) == 40


@pytest.mark.parametrize(("shuffle", "drop_last", "left"), [(False, True, 36), (True, False, 38)])
def test_a_restored_state_brings_its_own_drop_last(shuffle, drop_last, left):
    begun = gl.BatchLoader(range(42), local_batch_size=4, shuffle=shuffle, drop_last=drop_last)
    next(iter(begun))
    resumed = restored(gl.BatchLoader(range(42), local_batch_size=4, shuffle=shuffle), begun.state_dict())
    assert resumed.state_dict() == begun.state_dict()
    assert len(flat(resumed)) == left


@every_training_loader
@pytest.mark.parametrize("peeks", [False, True])
def test_an_epoch_counter_of_ones_own_does_not_repeat_a_finished_epoch(make, peeks):
    loader = make()
    first, state, second = flat(loader), loader.state_dict(), flat(loader)
    resumed, passes = restored(make(), state), []
    if peeks:
        next(iter(resumed))
    for epoch in 0, 1, 0:
        resumed.set_epoch(epoch)
        passes.append(flat(resumed))
    assert passes == [[], second, first]


def test_an_epoch_that_a_larger_batch_finishes_is_not_repeated():
    begun = gl.BatchLoader(range(42), local_batch_size=3, shuffle=True)
    list(islice(begun, 13))
    resumed = restored(gl.BatchLoader(range(42), local_batch_size=6, shuffle=True), begun.state_dict())
    resumed.set_epoch(0)
    assert (flat(resumed), len(flat(resumed))) == ([], 42)


@pytest.mark.parametrize(
    "make",
    [
        lambda view, seed: gl.BatchLoader(view, shuffle=True, shuffle_seed=seed),
        lambda view, seed: gl.BatchLoader(view.map(abs), shuffle_seed=seed),
        lambda view, seed: gl.DataPipeline(view, max_length=1, seed=seed),
        lambda view, seed: DataLoader(view, shuffle=True, seed=seed),
    ],
)
def test_a_seed_that_a_mix_would_ignore_is_refused(make):
    for seed in 0, 1:
        with pytest.raises(ValueError, match=rf"is {seed}, but a mix keeps its own order.*MixedDataset\(..., seed="):
            next(iter(make(mix(seed=7), seed)))
    assert flat(make(mix(seed=7), 7)) == flat(mix(seed=7))


def test_a_seed_may_serve_a_random_map_over_a_mix():
    noise = [RandomMap(lambda _, rng: rng.integers(2**30))]
    assert list(DataLoader(mix(), operations=noise, seed=1)) != list(DataLoader(mix(), operations=noise, seed=2))


@pytest.mark.parametrize("options", [{"shuffle_seed": 5}, {}], ids=["as it was", "without the seed"])
def test_a_run_that_gave_a_mix_a_seed_goes_on(options):
    state = gl.BatchLoader(mix(), shuffle=True, shuffle_seed=5).state_dict() | {"observation_offset": 9}
    assert flat(restored(gl.BatchLoader(mix(), shuffle=True, **options), state)) == flat(mix())[9:]


def test_the_record_loader_refuses_a_flawed_run_only_at_its_start():
    loader = DataLoader(mix(), shuffle=True, seed=5)
    with pytest.raises(ValueError, match="own order"):
        next(iter(loader))
    resumed = iter(loader)
    resumed.set_state(iter(loader).get_state())
    assert flat(resumed) == flat(mix())


@pytest.mark.parametrize("make", [gl.BatchLoader, lambda view: gl.DataPipeline(view, max_length=1)])
def test_a_further_epoch_may_not_exceed_max_passes(make):
    loader = make(mix(max_passes=2))
    assert len(flat(loader) + flat(loader)) == 84
    with pytest.raises(ValueError, match="max_passes"):
        next(iter(loader))


def test_the_record_loader_checks_max_passes_for_all_its_epochs():
    assert len(flat(DataLoader(mix(max_passes=2), num_epochs=2))) == 84
    with pytest.raises(ValueError, match="max_passes"):
        next(iter(DataLoader(mix(max_passes=2), num_epochs=3)))
    seen = []
    with pytest.raises(ValueError, match="max_passes"):
        seen.extend(islice(DataLoader(mix(max_passes=2), num_epochs=None), 100))
    assert len(seen) == 84


def test_an_amendment_that_a_run_has_yet_to_reach_does_not_vanish():
    planned = mix().amend(20, skip=5)
    state = gl.BatchLoader(planned).state_dict()
    with pytest.raises(gl.CheckpointError, match="was to be amended at 20.*strict=False"):
        gl.BatchLoader(mix()).load_state_dict(state)
    with pytest.raises(gl.CheckpointError, match="was to be amended at 20"):
        iter(DataLoader(mix())).set_state(iter(DataLoader(planned)).get_state())
    for view, strict in (mix(), False), (mix().amend(20, num_samples=42), True):
        cancelled = gl.BatchLoader(view)
        with pytest.warns(UserWarning, match="was to be amended at 20"):
            cancelled.load_state_dict(state, strict)
        assert flat(cancelled) == flat(mix())


def test_the_record_loader_has_a_state_of_its_own_and_passes_with_new_orders():
    def make():
        return DataLoader(range(12), batch_size=2, shuffle=True)

    both, loader = flat(DataLoader(range(12), shuffle=True, num_epochs=2)), make()
    assert flat(loader) == flat(loader) == both[:12]
    loader.sampler.set_epoch(1)
    assert flat(islice(loader, 2)) == both[12:16]
    resumed = restored(make(), loader.state_dict())
    resumed.sampler.set_epoch(1)
    assert (flat(resumed), flat(resumed)) == (both[16:], both[12:])


def test_an_amendment_at_a_state_begins_after_what_a_shuffle_buffer_holds():
    def make(view):
        return gl.DataPipeline(view, batch_size=3, max_length=1, shuffle_buffer=9)

    seen = flat(islice(begun := make(mix()), 4))
    state = begun.state_dict()
    rest = flat(restored(make(mix().amend(state, skip=5)), state))
    assert sorted(seen + rest) == sorted(flat(mix().amend(21, skip=5)))
    with pytest.raises(gl.CheckpointError, match="amended at position 12"):
        restored(make(mix().amend(12, skip=5)), state)
    with pytest.raises(ValueError, match="shuffle_buffer would move samples across the stages"):
        next(iter(make(mix().amend(21, skip=5))))


def test_an_amendment_takes_the_record_loaders_state_of_any_pass():
    loader = DataLoader(mix(), num_epochs=2)
    loader.sampler.set_epoch(1)
    list(islice(batches := iter(loader), 5))
    for state in loader.state_dict(), batches.get_state():
        assert mix().amend(state, skip=3).stages[-1][0] == 2 * 42 + 5
