import fcntl
import os
import subprocess

import pytest

from wikibridge.storage.lock import LOCK_NAME, LockedError, locked


def test_removing_the_file_does_not_free_the_lock(tmp_path):
    with locked(tmp_path):
        (tmp_path / LOCK_NAME).unlink()
        with pytest.raises(LockedError, match=str(tmp_path)), locked(tmp_path):
            pass
    with locked(tmp_path):
        pass


def test_a_daemon_of_the_first_release_is_respected(tmp_path):
    with (tmp_path / LOCK_NAME).open("wb", 0) as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        file.write(b"1234\n")
        with pytest.raises(LockedError, match="process 1234"), locked(tmp_path):
            pass


@pytest.mark.skipif(os.geteuid() != 0, reason="needs a second user")
def test_a_user_who_can_only_list_the_folder_cannot_keep_the_daemon_out(tmp_path):
    tmp_path.chmod(0o755)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    argv = ["flock", ".", "sh", "-c", "echo; read _"]
    with subprocess.Popen(argv, cwd=tmp_path, user=65534, **pipes) as other:
        assert other.stdout.readline()
        with locked(tmp_path), pytest.raises(LockedError), locked(tmp_path):
            pass
