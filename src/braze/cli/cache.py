"""`braze cache`. The work is imported when it runs, so that --help is quick."""

import sys
import time
from pathlib import Path
from typing import Annotated

import typer

app = typer.Typer(
    help="Manage compiled kernels, tuning results, fusion plans and packed weights.",
    no_args_is_help=True,
    rich_markup_mode=None,
)


@app.command("list")
def list_entries() -> None:
    """Show each entry's kind, size, last use and name."""
    from braze import cache, settings

    entries = cache.entries()
    for kind, name, nbytes, last_used in entries:
        when = time.strftime("%Y-%m-%d %H:%M", time.localtime(last_used))
        print(f"{kind:<7} {nbytes:>14,} B  {when}  {name}".rstrip())
    total = sum(entry.nbytes for entry in entries)
    _tell(f"{len(entries)} entries, {total:,} bytes, in {settings.current().cache_dir}")


@app.command()
def clear() -> None:
    """Delete every entry."""
    from braze import cache

    _tell(f"Deleted {cache.clear()} entries")


@app.command()
def export(file: Annotated[Path, typer.Argument(help="The file to write.")]) -> None:
    """Write all but the weights to one file, so that another machine starts warm."""
    from braze import cache

    _tell(f"Exported {cache.export_to(file)} entries to {file}")


@app.command("import")
def import_(file: Annotated[Path, typer.Argument(help="A file that export wrote.")]) -> None:
    """Add an exported cache. It holds machine code, so import only files that you trust."""
    from braze import cache

    _tell(f"Imported {cache.import_from(file)} entries from {file}")


def _tell(message: str) -> None:
    print(message, file=sys.stderr)
