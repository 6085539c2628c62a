"""A command that lacks an argument says so. With an old typer under a new click, it ran with None in its place."""

import pytest
from support import cli


@pytest.mark.parametrize(
    ("arguments", "message"), [(["inspect"], "Missing argument"), (["build", "a.jsonl"], "Missing option '--output'")]
)
def test_what_a_command_lacks_is_named(tmp_path, arguments, message):
    result = cli(*arguments, check=False, cwd=tmp_path)
    assert result.returncode == 2 and message in result.stderr and "Traceback" not in result.stderr
