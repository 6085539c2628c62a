import sys

from support import ROOT, run


def test_the_demo_trains_and_resumes():
    output = run(sys.executable, ROOT / "tools" / "demo.py").stdout
    assert "300 of 300 batches match" in output and "million tokens/s" in output
