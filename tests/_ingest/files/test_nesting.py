"""The limit on nesting is reported alike, however deep this Python's own JSON parser can go."""

import gc

import pytest

from guideloom.corpus import build
from guideloom.errors import RecordError


def build_from(tmp_path, suffix, record):
    path = tmp_path / f"a.{suffix}"
    path.write_text(f'{{"text": "a"}}\n{record}\n' if suffix == "jsonl" else f'[{{"text": "a"}},\n{record}]')
    build(path, tmp_path / "out", workers=1)


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["jsonl", "json"])
@pytest.mark.parametrize("depth", [101, 5000, 500_000])
@pytest.mark.parametrize("shape", ["cut off", "mistaken", "whole", "no object"])
def test_too_deep_a_record_is_named_as_such_whatever_else_is_wrong(tmp_path, suffix, depth, shape):
    down, up = "[" * (depth - 1), "]" * (depth - 1)
    records = {
        "cut off": '{"x": ' + down,
        "mistaken": '{"x": ' + down + up + " ?}",
        "whole": '{"text": "a", "x": ' + down + up + "}",
        "no object": f"[{down}{up}]",
    }
    gc.collect()  # Or other tests' garbage may be finalised at the parser's deepest point, with no stack left for that.
    with pytest.raises(RecordError, match="line 2: it is nested more than 100"):
        build_from(tmp_path, suffix, records[shape])


@pytest.mark.parametrize("suffix", ["jsonl", "json"])
@pytest.mark.parametrize(
    "value", ["[" * 99, "[" + "[]," * 200, '"\\"' + "[" * 200 + '"', '"' + "{" * 200 + "\\"], ids=range(4)
)
def test_a_mistake_within_the_limit_is_one_of_syntax(tmp_path, suffix, value):
    with pytest.raises(RecordError, match="line 2: it is not valid JSON"):
        build_from(tmp_path, suffix, '{"x": ' + value + "?}")
