"""Processes that were started by something that sets no RANK."""

import pytest

import guideloom
from guideloom import BatchLoader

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
    with pytest.warns(UserWarning, match=f"started 4 processes.*rank=.*{rank}.*world_size=.*{size}"):
        assert len(list(BatchLoader(range(8)))) == 8


def test_the_loaders_of_tensors_warn_too(launch, tmp_path):
    pytest.importorskip("torch")
    launch(LAUNCHES["srun"])
    (tmp_path / "text.txt").write_text("Some words. " * 20)
    for make in (
        lambda: guideloom.StatefulDataLoader(range(8)),
        lambda: guideloom.build_dataloader(guideloom.DataConfig()),
        lambda: guideloom.build_dataloader(guideloom.DataConfig(text_path=str(tmp_path / "text.txt"), block_size=8)),
    ):
        with pytest.warns(UserWarning, match="Slurm started 4 processes"):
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
def test_a_process_that_knows_its_rank_is_not_warned(launch, variables, options, steps):
    launch(variables)
    assert len(list(BatchLoader(range(8), **options))) == steps


def test_a_length_before_lightnings_fit_names_the_way_out(launch):
    launch({"WORLD_SIZE": 2, "LOCAL_RANK": 1, "NODE_RANK": 0})
    with pytest.raises(ValueError, match="Lightning.*estimated_stepping_batches"):
        len(BatchLoader(range(8)))
