"""Audio and images, as tensors."""

import io
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from PIL import Image
from support import ROOT, torchrun

import guideloom as gl

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("workers", [{}, {"num_workers": 2}, {"num_workers": 1, "parallel_method": "process"}])
@pytest.mark.parametrize("row", [[("sound", "i2")], [("sound", "i2"), ("clock", "u4")]])
def test_integers_can_stay_narrow(tmp_path, row, workers):
    storage, rows = gl.StreamStorage(tmp_path, gl.StreamNumpyFormat(row)), np.zeros(8, row)
    rows["sound"] = np.arange(-4, 4)
    with storage.sync_writer() as writer:
        writer.append(0, rows)
    windows, options = gl.StreamDataset(storage, 4), {"local_batch_size": 2, "device": "cpu", **workers}
    for view in (windows, windows.map(dict)):
        (narrow,) = gl.StatefulDataLoader(view, widen_integers=False, with_ids=True, **options)
        (wide,) = gl.StatefulDataLoader(view, **options)
        assert [narrow[name].numpy().dtype for name, _ in row] == [dtype for _, dtype in row]
        assert narrow["sound"].tolist() == wide["sound"].tolist() == [[-4, -3, -2, -1], [0, 1, 2, 3]]
        assert wide["sound"].dtype == narrow["sample_id"].dtype == torch.int64


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.bfloat16, torch.uint16, torch.uint32, torch.uint64])
def test_tensors_of_any_type_come_from_worker_processes(dtype):
    rows = torch.arange(6).reshape(2, 3).to(dtype)
    options = {"local_batch_size": 2, "device": "cpu", "num_workers": 1, "parallel_method": "process"}
    ((found, last),) = gl.StatefulDataLoader([0, 1], lambda _: (rows.T, rows[1, 2]), **options)
    assert (found.dtype, found.tolist(), last.dtype, last.item()) == (dtype, rows.T.tolist(), dtype, 5)


def test_bytes_stay_beside_the_tensors(tmp_path):
    storage = gl.DocumentStorage(tmp_path, gl.DocumentFieldsFormat())
    with storage.sync_writer() as writer:
        writer.extend(0, [{"file": bytes(40 * n), "label": n} for n in range(3)])
    options = {"local_batch_size": 3, "device": "meta", "num_workers": 1, "parallel_method": "process"}
    (batch,) = gl.StatefulDataLoader(gl.DocumentDataset(storage).map(dict), **options)
    assert batch["file"] == [b"", bytes(40), bytes(80)] and batch["label"].is_meta
    (batch,) = gl.build_dataloader(gl.DataConfig(micro_batch_size=3), dataset=storage)
    assert batch["file"] == [b"", bytes(40), bytes(80)] and batch["label"].tolist() == [0, 1, 2]


def write_jpegs(path):
    """Store 40 pictures of different sizes in three shards. The class is the channel that is bright."""
    storage, rng = gl.DocumentStorage(path, gl.DocumentFieldsFormat()), np.random.default_rng(0)
    with storage.sync_writer() as writer:
        for number in range(40):
            pixels, file = rng.integers(128, size=(40 + number, 48, 3), dtype="u1"), io.BytesIO()
            pixels[..., number % 3] += 127
            Image.fromarray(pixels).save(file, "JPEG")
            writer.append(number // 14, {"jpg": file.getvalue(), "label": number % 3})
    storage.seal()


def test_an_image_model_is_killed_and_resumes_on_more_processes(tmp_path):
    write_jpegs(tmp_path / "data")

    def train(processes, run, *arguments, **options):
        (tmp_path / run).mkdir(exist_ok=True)
        program = ROOT / "tests/pytorch/programs/with_images.py"
        return torchrun(processes, program, tmp_path / "data", tmp_path / run, *arguments, **options)

    def steps_of(run, processes):
        """Return the losses, and the id and the hash of the pixels of each sample, by step."""
        losses, seen = {}, {}
        for path in (tmp_path / run).glob(f"log-{processes}-*"):
            for step, loss, samples in map(json.loads, path.read_text().splitlines()):
                losses[step] = losses.get(step, 0) + loss / processes
                seen[step] = sorted(seen.get(step, []) + samples)
        return [losses[step] for step in sorted(losses)], seen

    with ThreadPoolExecutor() as pool:  # Most of the time goes into imports, so the runs overlap.
        unbroken = pool.submit(train, 1, "unbroken")
        assert "SIGKILL" in train(2, "broken", 5, check=False).stderr
        train(3, "broken")
        unbroken.result()
    (losses, whole), (_, before), (_, after) = steps_of("unbroken", 1), steps_of("broken", 2), steps_of("broken", 3)

    assert sorted(before) == list(range(5)) and sorted(after) == list(range(4, 9))  # Step 4 was lost, in mid-epoch.
    assert before == {step: whole[step] for step in before} and after == {step: whole[step] for step in after}
    assert len({pixels for samples in whole.values() for _, pixels in samples}) == 9 * 12  # Each epoch draws anew.
    assert losses[-1] < losses[0] / 2
