import pytest
from support import python

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("method", ["thread", "process"])
def test_a_program_that_ends_in_mid_epoch_ends_quietly(method):
    code = """
        import sys, guideloom

        def cycle(loader):
            while True:
                yield from loader

        if __name__ == "__main__":
            batches = cycle(guideloom.BatchLoader(range(999), num_workers=2, parallel_method=sys.argv[1]))
            next(batches)
            sys.kept = list(sys.modules.values())  # Python empties modules that outlive the program, ours first.
    """
    assert python(code, method, timeout=60).stderr == ""
