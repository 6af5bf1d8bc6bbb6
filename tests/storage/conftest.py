import contextlib
import itertools
import subprocess
import tarfile
from pathlib import Path

import pytest


@pytest.fixture(params=["stopped", "killed"])
def released(request, tmp_path):
    """A state folder of release 0.1. tests/data/state/README.md says what is in it."""
    path = Path(__file__).parents[1] / "data" / "state" / f"0.1-{request.param}.tar.xz"
    with tarfile.open(path) as archive:
        for member in filter(tarfile.TarInfo.isfile, archive):
            file = tmp_path / "state" / member.name
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(archive.extractfile(member).read())
            file.chmod(member.mode)
    return tmp_path / "state"


class SmallDisk:
    def __init__(self, path):
        self.path = path

    def fill(self, what="blocks", leave=0):
        """Use up the blocks or the inodes, but for a few."""
        with contextlib.suppress(OSError):
            if what == "inodes":
                for number in itertools.count():
                    (self.path / f"filler{number}").touch()
            with (self.path / "filler").open("ab", 0) as file:
                while True:
                    file.write(bytes(1 << 16))
        if what == "inodes":
            for file in list(self.path.glob("filler*"))[:leave]:
                file.unlink()
        elif leave:
            with (self.path / "filler").open("ab") as file:
                file.truncate(file.tell() - 4096 * leave)

    def free(self):
        for file in self.path.glob("filler*"):
            file.unlink()


@pytest.fixture
def disk(tmp_path):
    """A real file system that can be filled."""
    path = tmp_path / "disk"
    path.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=8m,nr_inodes=100", "none", path]
    if subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("mounting a small disk needs root")
    yield SmallDisk(path)
    subprocess.run(["umount", "-l", path], check=True)
