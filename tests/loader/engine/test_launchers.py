"""How every loader finds its rank, and what it does where it cannot."""

import numpy as np
import pytest

import guideloom
from guideloom import BatchLoader, CheckpointError, DataPipeline
from guideloom.data import DataLoader, Filter

LAUNCHES = {
    "srun": {"SLURM_PROCID": 0, "SLURM_STEP_NUM_TASKS": 4, "SLURM_NTASKS": 8},
    "srun, in part": {"SLURM_PROCID": 1, "SLURM_NTASKS": 4},
    "Open MPI": {"OMPI_COMM_WORLD_RANK": 0, "OMPI_COMM_WORLD_SIZE": 4},
    "mpirun in a batch script": {"PMI_RANK": 3, "PMI_SIZE": 4, "SLURM_PROCID": 0, "SLURM_NTASKS": 8},
    "MVAPICH": {"MV2_COMM_WORLD_RANK": 1, "MV2_COMM_WORLD_SIZE": 4},
}


@pytest.fixture
def launch(monkeypatch):
    def set_variables(variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))

    return set_variables


@pytest.mark.parametrize("variables", LAUNCHES.values(), ids=LAUNCHES)
def test_a_process_that_would_load_everything_is_told_what_to_pass(launch, variables):
    launch(variables)
    rank, size, *_ = variables
    with pytest.raises(ValueError, match=f"started 4 processes.*rank=.*{rank}.*world_size=.*{size}"):
        list(BatchLoader(range(8)))
    with pytest.raises(ValueError, match=f"started 4 processes.*shard_index=.*{rank}.*shard_count=.*{size}"):
        list(DataLoader(range(8)))
    with pytest.raises(ValueError, match="has 4 processes.*world_size=1"):
        list(DataPipeline([[1]]))


def test_the_loaders_of_tensors_refuse_too(launch, tmp_path):
    pytest.importorskip("torch")
    launch(LAUNCHES["srun"])
    (tmp_path / "text.txt").write_text("Some words. " * 20)
    for make in (
        lambda: guideloom.StatefulDataLoader(range(8)),
        lambda: guideloom.build_dataloader(guideloom.DataConfig()),
        lambda: guideloom.build_dataloader(guideloom.DataConfig(text_path=str(tmp_path / "text.txt"), block_size=8)),
    ):
        with pytest.raises(ValueError, match="Slurm started 4 processes"):
            next(iter(make()))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("variables", "options", "steps"),
    [
        ({"SLURM_PROCID": 0, "SLURM_NTASKS": 4}, {}, 8),  # A batch script, with no srun.
        ({"SLURM_PROCID": 0, "SLURM_NTASKS": 4, "SLURM_STEP_NUM_TASKS": 1}, {}, 8),
        ({"OMPI_COMM_WORLD_RANK": 0, "OMPI_COMM_WORLD_SIZE": 1}, {}, 8),
        ({**LAUNCHES["srun"], "RANK": 1, "WORLD_SIZE": 2}, {}, 4),  # torchrun under srun.
        ({**LAUNCHES["srun"], "RANK": 0, "WORLD_SIZE": 1}, {}, 8),
        (LAUNCHES["srun"], {"rank": 0, "world_size": 4}, 2),
        (LAUNCHES["srun"], {"world_size": 1}, 8),
    ],
)
def test_a_process_that_knows_its_rank_is_not_refused(launch, variables, options, steps):
    launch(variables)
    assert len(list(BatchLoader(range(8), **options))) == steps


def test_a_length_before_lightnings_fit_names_the_way_out(launch):
    launch({"WORLD_SIZE": 2, "LOCAL_RANK": 1, "NODE_RANK": 0})
    with pytest.raises(ValueError, match="Lightning.*estimated_stepping_batches"):
        len(BatchLoader(range(8)))


def flat(batches):
    return [int(value) for batch in batches for value in np.ravel(batch)]


def test_the_record_loader_finds_its_shard_unless_it_is_told(launch):
    launch({"RANK": 1, "WORLD_SIZE": 2})
    assert flat(DataLoader(range(6), batch_size=2)) == [1, 3, 5]
    assert flat(DataLoader(range(6), shard_count=3)) == [0, 3]
    assert flat(DataLoader(range(3), shard_count=1)) == [0, 1, 2]
    with pytest.raises(ValueError, match="has 2 processes.*shard_count=1"):
        list(DataLoader(range(6), sampler=[4, 2]))
    assert flat(DataLoader(range(6), sampler=[4, 2], shard_count=1)) == [4, 2]


def test_an_undivided_record_loaders_state_is_not_divided_unasked(launch):
    whole = iter(DataLoader(range(6)))
    next(whole)
    launch({"RANK": 1, "WORLD_SIZE": 2})
    with pytest.raises(CheckpointError, match="gave all the records.*shard_count=1"):
        iter(DataLoader(range(6))).set_state(whole.get_state())
    resumed = iter(DataLoader(range(6), shard_count=1))
    resumed.set_state(whole.get_state())
    assert list(resumed) == [1, 2, 3, 4, 5]


class Stream:
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


@pytest.mark.parametrize("kind", [list, Stream])
@pytest.mark.parametrize("buffer", [0, 5])
def test_a_pipeline_is_divided_once_it_is_told(launch, kind, buffer):
    def make(**options):
        options = {"batch_size": 2, "max_length": 1, "shuffle_buffer": buffer, **options}
        return DataPipeline(kind([[n] for n in range(13)]), **options)

    order, alone = flat(make()), make().state_dict()
    for rank in range(3):
        launch({"RANK": rank, "WORLD_SIZE": 3})
        with pytest.raises(ValueError, match="has 3 processes.*world_size"):
            list(make())
        (resumed := make()).load_state_dict(alone)
        with pytest.raises(ValueError, match="has 3 processes"):
            list(resumed)
        assert flat(make(world_size=1)) == order
        batches = list(make(world_size=3))
        assert flat(batches) == order[rank::3]
        assert [batch.shape for batch in batches] == [(2, 1), (2, 1), (1 if rank == 0 else 0, 1)]
    begun, resumed = make(world_size=3), make(rank=1, world_size=2)
    next(iter(begun))
    resumed.load_state_dict(begun.state_dict())
    assert flat(resumed) == order[6:][1::2]
    assert kind is Stream or len(resumed) == 4


def test_shards_that_were_found_may_not_take_unequal_steps_in_a_process_group(monkeypatch):
    monkeypatch.setattr("guideloom.loader.engine._ranks._torch_ranks", lambda *_: (1, 2))
    assert flat(DataLoader(range(7), batch_size=2)) == [1, 3, 5]
    assert next(iter(DataLoader(range(5), operations=[Filter(bool)], num_epochs=None))) == 1
    assert flat(DataLoader(range(5), batch_size=2, shard_index=1, shard_count=2)) == [1, 3]
    for loader in (
        DataLoader(range(5), batch_size=2),
        DataLoader(range(7), batch_size=2, drop_remainder=True),
        DataLoader(range(8), operations=[Filter(bool)]),
    ):
        with pytest.raises(ValueError, match="unequal numbers of steps.*num_epochs=None.*shard_index"):
            iter(loader)


def test_the_hosts_of_a_jax_job_get_their_shares(monkeypatch):
    jax = pytest.importorskip("jax")
    monkeypatch.setattr(jax.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    monkeypatch.setattr(jax, "process_index", lambda: 1)
    assert flat(BatchLoader(range(6))) == flat(DataLoader(range(6))) == [1, 3, 5]
    with pytest.raises(ValueError, match="has 2 processes"):
        list(DataPipeline([[1]]))
