"""Conversations to ids and masks, against transformers' apply_chat_template; and time against the number of turns.

    python benchmarks/chat.py [--conversations N] [--processes N] [--rounds N] [--tokenizer NAME]

Both sides read the same JSON Lines, on as many processes, with one tokenizer thread in each. Both times include
loading the tokenizer. We get the published template, without marks, and write a sealed dataset. transformers gets TRL's
marked version of it and batches of conversations, and its results are thrown away.
"""

import argparse
import json
import multiprocessing
import os
import random
from functools import partial
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from typing import Any

from _harness import interleaved, scratch, seconds, table, target

os.environ["TOKENIZERS_PARALLELISM"] = "false"

from transformers import AutoTokenizer

from guideloom.corpus import build

TEMPLATES = Path(find_spec("trl").origin).parent / "chat_templates"
WORDS = (Path(__file__).parent.parent / "docs" / "building.md").read_text().split()
PARAMETERS = {"type": "object", "properties": {"query": {"type": "string", "description": "What to look for"}}}
TOOLS = [{"type": "function", "function": {"name": "search", "description": "Search", "parameters": PARAMETERS}}]
CASES = {
    "Qwen2.5, short turns": ("qwen2_5", 12, False),
    "Qwen2.5": ("qwen2_5", 120, False),
    "Qwen3, with tool calls": ("qwen3", 120, True),
}


def conversation(rng: random.Random, exchanges: int, words: int, with_tools: bool) -> dict[str, Any]:
    def text(most: int) -> str:
        start = rng.randrange(len(WORDS) - 2 * words)
        return " ".join(WORDS[start : start + rng.randint(most // 2, most * 3 // 2)])

    messages: list[dict[str, Any]] = []
    for number in range(exchanges):
        messages.append({"role": "user", "content": text(words // 3)})
        if with_tools and number % 2:
            call = {"type": "function", "function": {"name": "search", "arguments": {"query": text(4)}}}
            messages.append({"role": "assistant", "content": "", "tool_calls": [call]})
            messages.append({"role": "tool", "content": text(words // 2)})
        messages.append({"role": "assistant", "content": text(words)})
    return {"messages": messages, "tools": TOOLS if with_tools else None}


def write(path: Path, count: int, *shape: Any) -> Path:
    rng = random.Random(0)
    path.write_text("".join(json.dumps(conversation(rng, *shape)) + "\n" for _ in range(count)))
    return path


def ours(path: Path, template: str, processes: int) -> float:
    options = {"chat_template": TEMPLATES / f"{template}.jinja", "shard_bytes": path.stat().st_size // processes + 1}
    with scratch() as out:
        saved = path.parent / "tokenizer"
        return seconds(
            lambda: build(path, out, tokenizer=saved, chat=True, as_text="all", workers=processes, **options)
        )


def peer_share(path: Path, template: str, processes: int, number: int) -> None:
    source = (TEMPLATES / f"{template}_training.jinja").read_text()
    tokenizer = AutoTokenizer.from_pretrained(path.parent / "tokenizer")
    with path.open() as file:
        lines = islice(file, number, None, processes)
        while records := list(map(json.loads, islice(lines, 64))):
            conversations, tools = [record["messages"] for record in records], records[0]["tools"]
            tokenizer.apply_chat_template(conversations, tools, chat_template=source, return_assistant_tokens_mask=True)


def peer(path: Path, template: str, processes: int) -> float:
    def work() -> None:
        with multiprocessing.get_context("fork").Pool(processes) as pool:
            pool.map(partial(peer_share, path, template, processes), range(processes), 1)

    return seconds(work)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--conversations", type=int, default=12000)
    parser.add_argument("--processes", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    arguments = parser.parse_args()
    count, processes = arguments.conversations, arguments.processes
    tokenizer = AutoTokenizer.from_pretrained(arguments.tokenizer, model_max_length=10**9)
    with scratch() as folder:
        tokenizer.save_pretrained(folder / "tokenizer")
        for name, (template, words, with_tools) in CASES.items():
            path = write(folder / "chats.jsonl", count, 4, words, with_tools)
            sides = {"GuideLoom": ours, "transformers": peer}
            contenders = {side: partial(measure, path, template, processes) for side, measure in sides.items()}
            times = interleaved(contenders, arguments.rounds)
            rates = {side: count / time for side, time in times.items()}
            table(f"{name}, on {processes} processes", rates, "conversations/s")
            target("GuideLoom over transformers", times["transformers"] / times["GuideLoom"], at_least=1)
        contenders = {}
        for exchanges in (10, 100, 1000):
            path = write(folder / f"{exchanges}.jsonl", max(1, count // 2000) * 1000 // exchanges, exchanges, 120, True)
            contenders[f"{exchanges:,} exchanges each"] = partial(ours, path, "qwen3", 1)
        times = interleaved(contenders, arguments.rounds)
        table("The same amount of text in ever longer conversations, with Qwen3's template", times, "s")
        short, middle, long = times.values()
        target("Time for a text at 10x the turns, the worse of two", max(middle / short, long / middle), at_most=1.1)


if __name__ == "__main__":
    main()
