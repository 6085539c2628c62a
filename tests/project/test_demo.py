import re
import sys

import pytest
from support import ROOT, run

pytestmark = pytest.mark.slow


def test_the_demo_trains_and_resumes():
    output = run(sys.executable, ROOT / "tools" / "demo.py").stdout
    assert "300 of 300 batches match" in output and "million tokens/s" in output
    steps = sorted(map(int, re.findall(r"step ([0-9]+), rank 0", output)))
    assert steps and f"had it at steps {steps}" in output
