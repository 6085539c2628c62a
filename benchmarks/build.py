"""JSON Lines to sealed shards with GPT-2's tokenizer, against the bare tokenizer and datatrove; and peak memory.

    python benchmarks/build.py [0.x] [1.x] [memory] [files] [--rounds N] [--files N]

The text is the source of Python's standard library, in documents of about 4 kB, repeated where more is needed. Each
measurement has a process of its own and all cores. A pipeline's time includes loading the tokenizer and starting
workers. The bare tokenizer's does not: it is given lists of strings, and its results are thrown away unread.

`files` compares a build of many small text files with one of a tenth as many. It uses one worker and the `bytes`
tokenizer, so that the cost of each file is all that counts, and more shards do not bring in more cores.
"""

import argparse
import json
import os
import resource
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterator
from functools import partial
from itertools import cycle
from pathlib import Path

from _harness import interleaved, scratch, seconds, table, target

CORES = len(os.sched_getaffinity(0))
RELEASES = {"0.x": {}, "1.x": {"PYTHONPATH": str(Path(sys.prefix) / "tokenizers-1")}}


def documents() -> Iterator[str]:
    library = Path(sysconfig.get_path("stdlib"))
    for path in sorted(library.rglob("*.py")):
        if "site-packages" not in path.relative_to(library).parts:
            with path.open(encoding="utf-8", errors="replace") as file:
                while lines := file.readlines(4096):
                    yield "".join(lines)


def write_corpus(folder: Path, megabytes: int, files: int = 1) -> Path:
    """Write one large file, which we split. datatrove cannot, so it gets the same lines in a file for each core."""
    folder.mkdir()
    texts = enumerate(cycle(map(json.dumps, documents())))
    for number in range(files):
        with (folder / f"{number}.jsonl").open("wb") as file:
            while file.tell() < megabytes * 10**6 / files:
                file.write(('{{"id": "{}", "text": {}}}\n'.format(*next(texts))).encode())
    os.sync()  # Or writing the input would compete with the build for the disk.
    return folder


def bare(corpus: Path, tokenizer_file: str, _: Path) -> float:
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(tokenizer_file)
    encode = tokenizer.compile().encode_batch if hasattr(tokenizer, "compile") else tokenizer.encode_batch_fast
    texts = [json.loads(line)["text"] for path in corpus.iterdir() for line in path.open()]
    batches = [texts[start : start + 1000] for start in range(0, len(texts), 1000)]
    return seconds(lambda: [len(encode(batch, add_special_tokens=False)) for batch in batches])


def ours(corpus: Path, tokenizer_file: str, output: Path) -> float:
    from guideloom.corpus import build

    return seconds(lambda: build(corpus, output, tokenizer=tokenizer_file))


def datatrove(corpus: Path, tokenizer_file: str, output: Path) -> float:
    from datatrove.executor import LocalPipelineExecutor
    from datatrove.pipeline.readers import JsonlReader
    from datatrove.pipeline.tokens import DocumentTokenizer

    writer = DocumentTokenizer(str(output), tokenizer_file, eos_token="<|endoftext|>", shuffle_documents=False)
    pipeline = [JsonlReader(str(corpus)), writer]
    return seconds(LocalPipelineExecutor(pipeline, CORES, logging_dir=str(output / "logs"), start_method="fork").run)


def peak(corpus: Path, tokenizer_file: str, output: Path) -> float:
    ours(corpus, tokenizer_file, output)
    # getrusage would count this process as at least as large as the one that started it.
    own = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
    return max(own, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss) / 1024


def measure(function: str, release: str, corpus: Path) -> float:
    output = corpus.parent / "output"
    paths = filter(None, [RELEASES[release].get("PYTHONPATH"), os.environ.get("PYTHONPATH")])
    command = [sys.executable, __file__, "--child", function, corpus, corpus.parent / "tokenizer.json", output]
    result = subprocess.run(command, env=os.environ | {"PYTHONPATH": os.pathsep.join(paths)}, capture_output=True)
    if result.returncode:
        raise RuntimeError(result.stderr.decode())
    shutil.rmtree(output, ignore_errors=True)
    return float(result.stdout.split()[-1])


def speed(folder: Path, release: str, megabytes: int, goal: float, rounds: int) -> None:
    corpus = write_corpus(folder / release, megabytes)
    contenders = {"The bare tokenizer": partial(measure, "bare", release, corpus)}
    contenders["guideloom build"] = partial(measure, "ours", release, corpus)
    if release == "0.x":  # datatrove does not run on 1.x.
        contenders["datatrove"] = partial(measure, "datatrove", release, write_corpus(folder / "cut", megabytes, CORES))
    rates = {name: megabytes / time for name, time in interleaved(contenders, rounds).items()}
    table(f"{megabytes:,} MB of JSON Lines, tokenizers {release}, {CORES} cores", rates, "MB/s")
    target("guideloom build / bare", rates["guideloom build"] / rates["The bare tokenizer"], at_least=goal)


def memory(folder: Path) -> None:
    peaks = {f"{size:,} MB": measure("peak", "1.x", write_corpus(folder / str(size), size)) for size in (100, 1000)}
    table("Peak resident memory of the largest process, tokenizers 1.x", peaks, "MiB")
    target("Ten times the corpus / one", peaks["1,000 MB"] / peaks["100 MB"], at_most=1.1)


def write_small_files(folder: Path, count: int) -> Path:
    folder.mkdir()
    for number, text in zip(range(count), cycle(documents())):
        (folder / f"{number:07d}.txt").write_text(text[:200], "utf-8")
    os.sync()
    return folder


def many_files(folder: Path, count: int, rounds: int) -> None:
    from guideloom.corpus import build

    def timed(inputs: object) -> float:
        time = seconds(lambda: build(inputs, folder / "output", workers=1, progress=lambda done, total: None))
        shutil.rmtree(folder / "output")
        return time

    corpora = {f"{size:,} files": write_small_files(folder / f"files-{size}", size) for size in (count // 10, count)}
    forms = {"a folder": str, "a glob": lambda path: f"{path}/*.txt", "a list": lambda path: sorted(path.iterdir())}
    for form, inputs_in in forms.items():
        times = interleaved({name: partial(timed, inputs_in(path)) for name, path in corpora.items()}, rounds)
        table(f"Text files of 200 characters, given as {form}", times, "s")
        few, many = times.values()
        target("Ten times the files / one", many / few, at_most=12)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["0.x", "1.x", "memory", "files"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--files", type=int, default=100_000)
    arguments = parser.parse_args()
    with scratch() as folder:
        if set(arguments.parts) - {"files"}:
            from huggingface_hub import hf_hub_download

            shutil.copy(hf_hub_download("openai-community/gpt2", "tokenizer.json"), folder / "tokenizer.json")
        if "0.x" in arguments.parts:
            speed(folder, "0.x", 48, 0.85, arguments.rounds)
        if "1.x" in arguments.parts:
            speed(folder, "1.x", 1000, 0.5, arguments.rounds)
        if "memory" in arguments.parts:
            memory(folder)
        if "files" in arguments.parts:
            many_files(folder, arguments.files, arguments.rounds)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        print(globals()[sys.argv[2]](Path(sys.argv[3]), sys.argv[4], Path(sys.argv[5])))
    else:
        main()
