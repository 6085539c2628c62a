"""A checkpoint notices that another library's dataset holds other rows, though its length is the same."""

from itertools import islice

import pytest

import guideloom as gl

datasets = pytest.importorskip("datasets")
torch = pytest.importorskip("torch")


def rows(seed):
    return datasets.Dataset.from_dict({"input_ids": [[n] for n in range(60)]}).shuffle(seed=seed)


def generator(seed):
    return torch.Generator().manual_seed(seed)


def mixed(seed):
    return gl.MixedDataset({"rows": gl.SequenceDataset(rows(seed))}, {"rows": 1}, num_samples=60)


LOADERS = {
    "Hugging Face": lambda seed: gl.BatchLoader(rows(seed), list),
    "in a pipeline": lambda seed: gl.DataPipeline(rows(seed)),
    "in a mix": lambda seed: gl.BatchLoader(mixed(seed), list),
    "split": lambda seed: gl.BatchLoader(gl.train_validation_split(rows(seed), 10)[0], list),
    "random_split": lambda seed: gl.BatchLoader(torch.utils.data.random_split(range(60), [50, 10], generator(seed))[0]),
    "tensors": lambda seed: gl.BatchLoader(
        torch.utils.data.TensorDataset(torch.randperm(60, generator=generator(seed)))
    ),
}


@pytest.mark.parametrize("make", LOADERS.values(), ids=LOADERS)
def test_data_in_another_order_is_refused(make):
    begun = make(1)
    list(islice(begun, 2))
    make(1).load_state_dict(begun.state_dict())
    with pytest.raises(gl.CheckpointError, match="other rows.*fix that seed"):
        make(2).load_state_dict(begun.state_dict())


def test_a_state_without_a_hash_of_rows_restores_and_random_maps_draw_as_they_did():
    class KnownByLength:
        def __len__(self):
            return 60

        def __getitem__(self, index):
            return index

    def noise(source):
        return gl.BatchLoader(gl.SequenceDataset(source).random_map(lambda _, rng: rng.integers(2**30)))

    old, resumed = noise(KnownByLength()), noise(rows(1))
    list(islice(old, 2))
    resumed.load_state_dict(old.state_dict())
    assert list(resumed) == list(noise(KnownByLength()))[2:]


def test_transforms_and_the_folders_of_files_do_not_count():
    def files(folder):
        return datasets.Dataset.from_dict({"image": [{"bytes": None, "path": f"/{folder}/{n}.jpg"} for n in range(3)]})

    failing = files("there").with_transform(lambda batch: 1 / 0)
    gl.BatchLoader(failing).load_state_dict(gl.BatchLoader(files("here")).state_dict())


def test_the_rows_of_a_source_that_an_amendment_adds_count_too():
    def loader(seed):
        added = {"more": gl.SequenceDataset(rows(seed))}
        return gl.BatchLoader(mixed(1).amend(0, add=added, weights={"rows": 1, "more": 1}), list)

    begun = loader(2)
    next(iter(begun))
    loader(2).load_state_dict(begun.state_dict())
    with pytest.raises(gl.CheckpointError, match="position 0 > added source 'more' has other rows"):
        loader(3).load_state_dict(begun.state_dict())
