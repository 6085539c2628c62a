"""Stopping a job at each of its calls that touch the disk."""

import builtins
import os

STEPS = [(builtins, "open"), *((os, name) for name in ("open", "fsync", "replace", "link", "unlink", "mkdir", "rmdir"))]


def fail_at(step, fail, patch=setattr):
    """Call `fail` in place of the step-th call that touches the disk. Returns a function that counts the calls."""
    calls = []

    def counted(function):
        def call(*arguments, **options):
            calls.append(function)
            if len(calls) == step:
                fail()
            return function(*arguments, **options)

        return call

    for module, name in STEPS:
        patch(module, name, counted(getattr(module, name)))
    return calls.__len__
