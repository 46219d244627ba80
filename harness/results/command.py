"""`python -m harness compare OLD.json NEW.json`."""

from __future__ import annotations

import argparse
import gc
import sys
from pathlib import Path

from harness.results import file, text
from harness.results.compare import compare


def compare_command(args: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m harness compare",
        description="Says what got worse between two files written by --harness-json.",
        epilog="Exit status: 0 for no regression; 1 for a regression, lost coverage or an incomplete NEW; "
        "2 for a file that can't be read or written.",
    )
    parser.add_argument("old", metavar="OLD.json", type=Path)
    parser.add_argument("new", metavar="NEW.json", type=Path)
    parser.add_argument("--html", metavar="PATH", type=Path, help="also write one self-contained page")
    parser.add_argument("--markdown", action="store_true", help="print Markdown, for a CI job summary")
    given = parser.parse_args(args)
    if given.html and given.html.resolve() in (given.old.resolve(), given.new.resolve()):
        parser.error(f"--html would overwrite the result file {given.html}")
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]  # A crash would read as a regression.
    gc.disable()  # Loading makes millions of objects and no garbage.
    try:
        old, new = file.read(given.old), file.read(given.new)
        found = compare(old, new)
        print(text.markdown(found) if given.markdown else text.plain(found))
        if given.html:
            from harness.results import page

            page.write(given.html, new, old, found)
    except (file.Unreadable, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    return int(found.worse)
