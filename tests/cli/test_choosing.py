"""The commands that write columns, and choose by them."""

import json

import pytest
from support import cli

LEAK = "one two three four five six seven eight nine ten eleven twelve thirteen"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("choosing")
    texts = ["first", "second", "first", LEAK, "fifth", "sixth"]
    rows = [
        {"text": text, "id": f"d{n}", "score": n / 10, "meta": {"lang": "en\x1b[2J"}} for n, text in enumerate(texts)
    ]
    del rows[5]["score"]
    (folder / "in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "test.txt").write_text(LEAK.upper())
    assert (
        "1 of 6 documents have no 'score'"
        in cli("build", "in.jsonl", "-o", "data", "--keep", "score,meta.lang", cwd=folder).stderr
    )
    assert "repeats document 0 of" in cli("dedup", "data", cwd=folder).stdout
    assert f"in: {LEAK}" in cli("overlap", "data", "--with", "test.txt", "--column", "leak", cwd=folder).stdout
    return folder


@pytest.mark.slow
def test_select_inspect_show_and_verify(folder):
    def result(*arguments):
        return json.loads(cli(*arguments, "--json", cwd=folder).stdout)

    report = result("select", "data", "--where", "NOT duplicate AND NOT leak", "--where", "score > 0", "-o", "some")
    assert [report[name] for name in ("documents", "tokens", "of_documents", "missing")] == [2, 13, 6, 1]
    facts = result("inspect", "some")
    assert (facts["documents"], facts["rows"], facts["selection"]["documents"]) == (2, 13, 6)
    assert facts["columns"][-1] == {
        "name": "score",
        "type": "double",
        "missing": 0,
        "min": 0.1,
        "mean": 0.25,
        "max": 0.4,
    }
    cli("select", "some", "--copy", "-o", "copy", cwd=folder)
    for data in ("some", "copy"):
        for arguments in (["1"], ["--id", "d4"]):
            (document,) = result("show", data, *arguments)["samples"][0]["documents"]
            assert (document["text"], document["line"]) == ("fifth<|endoftext|>", 5)
        assert result("verify", data)["ok"]
    assert "not selected" in cli("show", "some", "--id", "d2", cwd=folder, check=False).stderr
    assert "No document" in cli("show", "data", "--id", "d", cwd=folder, check=False).stderr


def test_inspect_summarises_columns_as_plain_text(folder):
    text = cli("inspect", "data", cwd=folder).stdout
    assert "false (5), true (1)" in text and "0 to 0.4, 0.2 on average" in text and "en\\x1b[2J (6)" in text


@pytest.mark.slow
def test_annotate_and_errors(folder, tmp_path):
    (tmp_path / "more.csv").write_text("doc,stars\nd1,5\nd9,1\n")
    cli("select", "data", "--where", "true", "--copy", "-o", tmp_path / "own", cwd=folder)
    assert "5 documents and 1 row" in cli("annotate", "own", "more.csv", "--on", "id=doc", cwd=tmp_path).stdout
    assert "1 of 6 (16.7%)" in cli("select", "own", "--where", "stars = 5", cwd=tmp_path).stdout
    for condition, message in [("star = 5", "Did you mean 'stars'"), ("stars", "true or false"), ("stars = 1", "None")]:
        result = cli("select", "own", "--where", condition, "-o", "out", cwd=tmp_path, check=False)
        assert result.returncode == 1 and message in result.stderr and "Traceback" not in result.stderr
    assert not (tmp_path / "out").exists()
