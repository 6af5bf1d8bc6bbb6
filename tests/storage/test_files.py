import pytest

from wikibridge.storage.files import replacing, write_atomically


def test_a_file_is_replaced_whole_and_is_private(tmp_path):
    write_atomically(tmp_path / "file", b"old")
    write_atomically(tmp_path / "file", b"new")
    (file,) = tmp_path.iterdir()
    assert (file.read_bytes(), file.stat().st_mode & 0o777) == (b"new", 0o600)


def test_a_failure_leaves_the_old_content_and_no_draft(tmp_path):
    def fail_halfway():
        with replacing(tmp_path / "file") as draft:
            draft.write_bytes(b"ne")
            raise OSError("No space left on device")

    write_atomically(tmp_path / "file", b"old")
    with pytest.raises(OSError, match="No space"):
        fail_halfway()
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]
