"""The `thalweg` command."""

import argparse
from collections.abc import Sequence

import thalweg
from thalweg import view
from thalweg.kernels.native import cache
from thalweg.precompile import precompile


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("thalweg", description="Pages to watch and learn from.")
    parser.add_argument("--version", action="version", version=thalweg.__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    playback = commands.add_parser("view", help="play runs side by side")
    playback.add_argument("traces", nargs="+", help="files written by minimize(trace=...)")
    playback.add_argument("--names", nargs="+", help="one for each trace; by default, its file's")
    playback.add_argument("-o", "--output", default="runs.html")
    lesson = commands.add_parser("lesson", help="learn momentum and Adam by stepping them")
    lesson.add_argument("-o", "--output", default="lesson.html")
    commands.add_parser("compile", help="fill the cache now, and not in a first run's background")
    given = parser.parse_args(arguments)

    if given.command == "compile":
        where = f"The routines are compiled; the cache is {cache.folder()}"
        print(where if precompile() else "NumPy serves, so there is nothing to compile")
        return
    try:
        if given.command == "lesson":
            view.write_lesson(given.output)
        elif given.names is None:
            view.write_playback(given.traces, given.output)
        elif len(set(given.names)) == len(given.names) == len(given.traces):
            view.write_playback(dict(zip(given.names, given.traces, strict=True)), given.output)
        else:
            playback.error("give one name for each trace, and no name twice")
    except (OSError, ValueError, ModuleNotFoundError) as error:
        parser.exit(1, f"thalweg: {error}\n")
    print(f"Wrote {given.output}")
