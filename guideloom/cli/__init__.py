"""The command line: arguments and display only, on public names. Progress goes to stderr, and results to stdout."""

import sys
import warnings
from typing import Annotated, Any

import typer

from guideloom import KERNELS, __version__, without_secrets
from guideloom.cli._bench import bench
from guideloom.cli._display import note
from guideloom.cli._find import find
from guideloom.cli._inspect import inspect
from guideloom.cli._maintaining import merge, upgrade, verify
from guideloom.cli._making import build, convert
from guideloom.cli._marking import annotate, dedup, overlap
from guideloom.cli._selecting import relink, select
from guideloom.cli._show import show
from guideloom.errors import GuideLoomError

_app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)

_COMMANDS: list[Any] = [build, inspect, show, find, annotate, dedup, overlap, select]
_COMMANDS += [relink, verify, upgrade, merge, convert, bench]
for _command in _COMMANDS:
    _app.command()(_command)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"guideloom {__version__}\nKernels: {KERNELS}")
        raise typer.Exit


@_app.callback()
def _global_options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Build, check and look into datasets for training."""


def main() -> None:
    """Run the command line. A failure is one message and status 1."""
    warnings.showwarning = lambda message, *_, **__: note(without_secrets(f"Warning: {message}"))
    try:
        _app(prog_name="guideloom")
    except (GuideLoomError, OSError, ValueError, IndexError) as error:
        note(without_secrets("\n".join([f"Error: {error}", *getattr(error, "__notes__", ())])))
        sys.exit(1)
