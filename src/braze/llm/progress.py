"""Progress bars, drawn on stderr when it is a terminal."""

import io
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def progress_bar(label: str, total: int, *, shown: bool = True) -> Iterator[Callable[[int], None]]:
    """Yields a function that moves the bar on by a given amount."""
    if not shown or sys.stderr is None or not sys.stderr.isatty():
        yield lambda _amount: None
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(label, total=total)
        yield lambda amount: bar.advance(task, amount)


@contextmanager
def download_bar(name: str, total: int = 0) -> Iterator[Any]:
    """Yields a `tqdm_class` for the hub's client, which draws one bar in place of its several.

    It appears once there are bytes to fetch. `total` is how many, if that is known beforehand.
    """
    from huggingface_hub.utils import tqdm  # type: ignore[attr-defined]
    from rich import progress
    from rich.console import Console

    is_shown = sys.stderr is not None and sys.stderr.isatty()
    bar = progress.Progress(
        progress.TextColumn("Downloading {task.description}", markup=False),
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    )
    task = bar.add_task(name, total=None)

    class Tally(tqdm):
        """The client counts files, bytes received and bytes written. The bar shows the furthest."""

        monitor_interval = 0  # Or each such class would start a thread.

        def __init__(self, *arguments: Any, **options: Any) -> None:
            own = {"file": io.StringIO(), "disable": False, "leave": False, "miniters": 1}
            super().__init__(*arguments, **options | own)  # type: ignore[no-untyped-call]

        def display(self, *_: Any, **__: Any) -> bool:
            if is_shown and self.unit == "B" and self.total:
                [shown] = bar.tasks
                most = total or max(self.total, shown.total or 0)
                bar.update(task, total=most, completed=max(self.n, shown.completed))
                bar.start()
            return True

    try:
        yield Tally
    finally:
        is_shown = False  # A thread of the client's may outlast Ctrl-C.
        if bar.live.is_started:
            bar.stop()
