"""Printing. Results go to stdout, and progress, warnings and errors to stderr, so that --json can be piped."""

import contextlib
import json
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence

import torch
from rich import box
from rich.console import Console
from rich.progress import Progress
from rich.table import Table
from rich.text import Text

from moe_backends.backend import BackendError

_messages = Console(stderr=True)


def print_json(result: object) -> None:
    print(json.dumps(result, indent=2))


def print_table(title: str, headers: Sequence[str], rows: Sequence[Sequence[str]], numbers_from: int = 99) -> None:
    """Print a table, with the columns from `numbers_from` on right-aligned. Without headers it is a key-value list."""
    table = Table(box=box.SIMPLE_HEAD if headers else None, show_header=bool(headers), show_edge=False)
    for index, header in enumerate(headers):
        table.add_column(header, justify="right" if index >= numbers_from else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(Text, row))
    console = Console()
    console.print(Text(title, "bold"), table, sep="")


def complain(kind: str, message: str) -> None:
    _messages.print(Text.assemble((f"{kind}: ", "bold red" if kind == "error" else "yellow"), message), soft_wrap=True)


def note(message: str) -> None:
    _messages.print(Text(message, "dim"), soft_wrap=True)


@contextlib.contextmanager
def progress(message: str) -> Iterator[None]:
    """Show a spinner on a terminal, or print one line if stderr is redirected."""
    if _messages.is_terminal:
        with _messages.status(Text(message)):
            yield
    else:
        note(f"{message} ...")
        yield


@contextlib.contextmanager
def progress_bar(message: str) -> Iterator[Callable[[int, int], None]]:
    """Yield a function that takes the steps done and their total. If stderr is redirected, each tenth is one line."""
    with Progress(console=_messages, transient=True, disable=not _messages.is_terminal) as bar:
        task = bar.add_task(message, total=None)

        def update(done: int, total: int) -> None:
            bar.update(task, completed=done, total=total)
            if not _messages.is_terminal and done * 10 // total > (done - 1) * 10 // total:
                note(f"{message}: {done * 100 // total}%")

        yield update


@contextlib.contextmanager
def reporting_problems() -> Iterator[None]:
    """Print each warning as one line. On an error that the user can fix, print one line and exit with 1."""
    previous = warnings.showwarning
    warnings.showwarning = lambda message, *others, **keywords: complain("warning", str(message))
    try:
        yield
    except BrokenPipeError:  # the reader of stdout, such as `head`, has left; Typer exits quietly
        raise
    except (BackendError, ValueError, OSError, MemoryError, torch.OutOfMemoryError) as error:
        complain("error", str(error) or type(error).__name__)
        sys.exit(1)
    finally:
        warnings.showwarning = previous


def duration(microseconds: float) -> str:
    return f"{microseconds:.1f} us" if microseconds < 1000 else f"{microseconds / 1000:.2f} ms"
