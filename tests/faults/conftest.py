import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest


@pytest.fixture
def small_disk():
    with tempfile.TemporaryDirectory() as directory:
        mount = [shutil.which("mount") or "false", "-t", "tmpfs", "-o", "size=150m", "tmpfs", directory]
        if subprocess.run(mount, capture_output=True).returncode:
            pytest.skip("needs permission to mount a tmpfs")
        yield Path(directory)
        subprocess.run(["umount", "--lazy", directory], check=True)
