"""A backup with any manifest is accepted or refused in words."""

import contextlib
import tempfile
from pathlib import Path

from wikibridge.errors import StoreError
from wikibridge.storage.backup import MANIFEST, check_backup


def check_manifest(data: bytes) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / MANIFEST).write_bytes(data)
        (folder / "wikibridge.db").touch()
        with contextlib.suppress(StoreError):
            # A name that leads out of the folder would be copied by a restore.
            assert check_backup(folder).files.keys() <= {"wikibridge.db", MANIFEST}
