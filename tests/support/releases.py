"""Runs the code of a released commit, or of the working tree, as a black box.

    with Release(extract_release(tmp_path) / "src") as released:
        released.run_command("token", "new", "--data", data_directory, home=home)
        with released.create_server(data_directory) as server: ...

Released code runs on this environment's libraries, and PYTHONPATH selects its source.
"""

import io
import json
import os
import subprocess
import sys
import tarfile

from firsthop.demo.index_process import IndexProcess
from tests.support.system import ROOT, skip_or_fail

RELEASE_0_1_0 = "2a2c62c"

# Runs `python -m firsthop` once for each input line in a single process, to pay for the imports once.
_COMMAND_LOOP = """
import contextlib, io, json, os, runpy, sys
import firsthop
print(json.dumps(firsthop.__file__), flush=True)
for line in sys.stdin:
    os.environ["FIRSTHOP_HOME"], *sys.argv[1:] = json.loads(line)
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as err:
        try:
            runpy.run_module("firsthop", run_name="__main__")
        except SystemExit as exit:
            status = exit.code
    print(json.dumps([status, out.getvalue(), err.getvalue()]), flush=True)
"""


def extract_release(output_directory, commit=RELEASE_0_1_0):
    """Write the tree of `commit` to `output_directory` and return that. Skips if git lacks the commit."""
    archive = subprocess.run(["git", "-C", ROOT, "archive", commit], capture_output=True)
    if archive.returncode:
        skip_or_fail(f"needs commit {commit}: use a full clone, or run `git fetch --unshallow`")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as tar_file:
        tar_file.extractall(output_directory)
    return output_directory


class Release:
    """The `firsthop` command of the package under `source_directory`; by default, the working tree's."""

    def __init__(self, source_directory=ROOT / "src"):
        self.source_directory = source_directory
        self._command_loop = None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        """End the command process, and so its database connections. The next command starts a new one."""
        if command_loop := self._command_loop:
            self._command_loop = None
            command_loop.communicate(timeout=60)

    def run_command(self, *arguments, home, expect=0):
        """Run `firsthop ARGUMENTS --json` with FIRSTHOP_HOME=`home`, and return the printed document.

        Fails unless the exit status is `expect`; None accepts any status.
        """
        self._command_loop = self._command_loop or self._start_command_loop()
        print(
            json.dumps([*map(str, (home, *arguments)), "--json"]), file=self._command_loop.stdin, flush=True
        )
        reply = self._command_loop.stdout.readline()
        assert reply, f"firsthop crashed on {arguments}; the traceback is on stderr"
        exit_status, stdout, stderr = json.loads(reply)
        assert expect in (None, exit_status), f"{arguments} exited with {exit_status}:\n{stdout}{stderr}"
        return json.loads(stdout)

    def create_server(self, data_directory, *arguments, port=None):
        """Return an unstarted IndexProcess for `firsthop serve --data DATA_DIRECTORY ARGUMENTS`."""
        launcher = ["env", "-u", "PYTHONDONTWRITEBYTECODE", f"PYTHONPATH={self.source_directory}"]
        return IndexProcess(data_directory, *arguments, port=port, launcher=launcher)

    def _start_command_loop(self):
        environment = {name: value for name, value in os.environ.items() if not name.startswith("FIRSTHOP_")}
        command_loop = subprocess.Popen(
            [sys.executable, "-c", _COMMAND_LOOP],
            env=environment | {"PYTHONPATH": str(self.source_directory)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        package_file = json.loads(command_loop.stdout.readline())
        assert package_file == str(self.source_directory / "firsthop" / "__init__.py")
        return command_loop
