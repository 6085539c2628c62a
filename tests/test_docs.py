"""Runs every example in the README and under docs/.

A page's blocks run in order, in an empty folder of their own:

- `python` blocks are joined into one program, so later ones see earlier ones' names;
- `sh` blocks are run by bash, with `guideloom` and `python` on the path;
- a block with `title="NAME"` is saved under that name instead, for other blocks to use.

An HTML comment `<!-- tested by PATH -->` on the line before a block hands it to that file, which must exist.
"""

import os
import re
import sys
from pathlib import Path

import pytest
from support import ROOT, run

pytestmark = pytest.mark.slow

BLOCK = re.compile(
    r'(?:^<!-- tested by (?P<other>\S+) -->\n)?^```(?P<language>\w*)(?: title="(?P<name>[^"]+)")?\n(?P<code>.*?)^```$',
    re.MULTILINE | re.DOTALL,
)
PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))] if BLOCK.search(page.read_text())]


def program_of(page):
    lines = ["import pathlib as _pathlib, subprocess as _subprocess"]
    for block in BLOCK.finditer(page.read_text()):
        language, code = block["language"], block["code"]
        if block["other"]:
            assert (ROOT / block["other"]).is_file()
        elif block["name"]:
            lines.append(f"_pathlib.Path({block['name']!r}).parent.mkdir(parents=True, exist_ok=True)")
            lines.append(f"_pathlib.Path({block['name']!r}).write_text({code!r})")
        elif language == "python":
            lines.append(code)
        elif language == "sh":
            lines.append(f"_subprocess.run(['bash', '-euo', 'pipefail', '-c', {code!r}], check=True)")
        else:
            assert language in ("text", "json", "mermaid"), f"{page.name}: a {language!r} block would not be run"
    return "\n".join(lines)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run(page, tmp_path):
    (tmp_path / "_page.py").write_text(program_of(page))
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    run(sys.executable, "_page.py", cwd=tmp_path, env={"PATH": path})
