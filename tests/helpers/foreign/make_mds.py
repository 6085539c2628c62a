"""Writes the folders under mds/ with the real MosaicML writer (mosaicml-streaming 0.13.0), for the tests to read.

That package pins old versions of NumPy and transformers, so it is not among the test requirements. To run this:

    pip install --no-deps --target /tmp/mds mosaicml-streaming zstd python-snappy cramjam brotli catalogue pillow
    PYTHONPATH=/tmp/mds python tests/helpers/foreign/make_mds.py
"""

import importlib.util
import shutil
import sys
from decimal import Decimal
from pathlib import Path

import numpy as np

FOLDER = Path(__file__).parent / "mds"
CODECS = ["zstd", "gz:9", "bz2", "br", "snappy"]
DOCUMENTS = [(np.arange(length) * 7 + length).astype("i4") for length in (3, 1, 40, 300, 5, 17)]


def mixed(number):
    return {
        "text": f"naïve ☃ {number}",
        "blob": bytes(range(number)),
        "count": -number,
        "small": np.uint8(number),
        "half": np.float16(number / 4),
        "meta": {"tags": ["a", None], "n": number},
        "big": 2**62 + number,
        "ratio": number / 8,
        "price": Decimal(f"{number}.10"),
        "grid": np.arange(6, dtype="i2").reshape(2, 3) + number,
        "object": {number},
    }


def arrays(number):
    return {
        "any": np.full((number + 1, 2), number, ["u1", "f8", "i8"][number]),
        "fixed": np.full((2, 2), number / 2, "f4"),
        "label": number,
    }


def main():
    # The packages' own __init__ would import torchvision and cloud clients, which writing does not need.
    root = Path(importlib.util.find_spec("streaming").origin).parent
    for name, path in (("streaming", root), ("streaming.base", root / "base")):
        sys.modules[name] = type(sys)(name)
        sys.modules[name].__path__ = [str(path)]
    from streaming.base.format.mds.writer import MDSWriter
    from streaming.base.util import merge_index

    def write(name, columns, samples, **options):
        with MDSWriter(out=str(FOLDER / name), columns=columns, **options) as writer:
            for sample in samples:
                writer.write(sample)

    shutil.rmtree(FOLDER, ignore_errors=True)
    tokens, column = [{"tokens": document} for document in DOCUMENTS], {"tokens": "ndarray:int32"}
    write("plain", column, tokens, size_limit=1500, hashes=["sha1", "xxh64"])
    for codec in CODECS:
        write(codec.partition(":")[0], column, tokens, compression=codec)
    write("bytes", {"tokens": "bytes"}, [{"tokens": document.astype("i8").tobytes()} for document in DOCUMENTS])
    write(
        "masked",
        {"input_ids": "ndarray", "loss_mask": "ndarray:uint8", "source": "str"},
        [{"input_ids": ids, "loss_mask": (ids % 2).astype("u1"), "source": "web"} for ids in DOCUMENTS],
    )
    encodings = "str bytes int uint8 float16 json str_int str_float str_decimal ndarray:int16 pkl".split()  # noqa: SIM905
    write("mixed", dict(zip(mixed(0), encodings, strict=True)), map(mixed, range(3)))
    write("arrays", {"any": "ndarray", "fixed": "ndarray:float32:2,2", "label": "int"}, map(arrays, range(3)))
    write("merged/a", column, tokens[:2])
    write("merged/b", column, tokens[2:])
    merge_index([str(FOLDER / "merged" / part / "index.json") for part in "ab"], str(FOLDER / "merged"))


if __name__ == "__main__":
    main()
