"""python -m benchmarks [GROUP]...: each module that defines `run_benchmarks(bench)` is a group."""

import argparse
import os
import shutil
import tempfile
from importlib import import_module
from pathlib import Path

from benchmarks.harness import BenchmarkContext

GROUPS = sorted(
    path.stem
    for path in Path(__file__).parent.glob("[!_]*.py")
    if "\ndef run_benchmarks(" in path.read_text()
)


def parse_peer(text):
    """Split NAME=URL or NAME=PATH. A path is made absolute, because a peer runs in its own directory."""
    name, _, location = text.partition("=")
    if not location:
        raise argparse.ArgumentTypeError(f"expected NAME=URL or NAME=PATH, got {text!r}")
    return name, location if "://" in location else str(Path(location).expanduser().absolute())


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=f"any of {', '.join(GROUPS)}; default all")
    parser.add_argument("--work", type=Path, default=Path(tempfile.gettempdir()) / "firsthop-benchmarks")
    parser.add_argument("--seconds", type=int, default=5, help="duration of each wrk run")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--large", action="store_true", help="also run with 10 times the default data size")
    parser.add_argument("--peer", action="append", default=[], type=parse_peer, metavar="NAME=URL_OR_PATH")
    parser.add_argument("--save", type=Path, help="a JSON file for the figures")
    arguments = parser.parse_args()
    arguments.work.mkdir(parents=True, exist_ok=True)
    peers = dict(arguments.peer)
    for group in arguments.groups or GROUPS:
        print(group, flush=True)
        bench = BenchmarkContext(
            arguments.work.absolute(), arguments.seconds, arguments.rounds, arguments.large, peers, group
        )
        os.environ["FIRSTHOP_HOME"] = str(bench.create_scratch_directory())
        try:
            import_module(f"benchmarks.{group}").run_benchmarks(bench)
        finally:
            for scratch_directory in arguments.work.glob("scratch-*"):
                shutil.rmtree(scratch_directory)
        if arguments.save:
            bench.save_figures(arguments.save)


if __name__ == "__main__":
    main()
