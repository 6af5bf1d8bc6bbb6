"""Backups as folders of files with a list of checksums, and how one takes the state's place.

A restore has three steps. The files are copied to `restore.draft` in the state folder and checked.
That is renamed `restore.pending`, and from then on nothing starts until the restore is finished.
Then each file is moved to its place, which can be repeated from any point.
"""

import contextlib
import hashlib
import os
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

import msgspec

from wikibridge.errors import StoreError
from wikibridge.storage.database import JOURNALS
from wikibridge.storage.files import flush, write_atomically

MANIFEST = "backup.json"
FORMAT = 1
_DRAFT, _PENDING = "restore.draft", "restore.pending"


class Manifest(msgspec.Struct):
    """Written last, so a folder that has one is a whole backup."""

    format: int
    time: int
    files: dict[str, str]
    """The SHA-256 of each, by its path in the state folder."""


@contextlib.contextmanager
def new_backup(target: Path) -> Iterator[None]:
    """Make `target` a backup of what the block puts there, or leave it empty. Raises OSError."""
    target.mkdir(0o700, parents=True, exist_ok=True)
    if any(target.iterdir()):
        raise StoreError(f"{target} is not empty: name a new folder for each backup")
    target.chmod(0o700)
    try:
        yield
        _seal(target)
        files = {str(file.relative_to(target)): _checksum(file) for file in files_in(target)}
        manifest = msgspec.json.encode(Manifest(FORMAT, int(time.time()), files))
        write_atomically(target / MANIFEST, msgspec.json.format(manifest))
        flush(target.parent)
    except BaseException:
        for made in target.iterdir():
            shutil.rmtree(made) if made.is_dir() else made.unlink()
        raise


def check_backup(source: Path) -> Manifest:
    """Return the manifest of a backup whose files all match it. Raises StoreError or OSError."""
    try:
        manifest = msgspec.json.decode((source / MANIFEST).read_bytes(), type=Manifest)
    except (FileNotFoundError, NotADirectoryError):
        raise StoreError(
            f"{source} is not a folder that `wikibridge backup` completed: it has no {MANIFEST}"
        ) from None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise StoreError(f"{source / MANIFEST} is damaged: {error}") from None
    if manifest.format > FORMAT:
        raise StoreError(f"{source} was written by a newer wikibridge")
    present = {str(file.relative_to(source)) for file in files_in(source)}
    for name, checksum in manifest.files.items():
        if name not in present or _checksum(source / name) != checksum:
            fault = "has changed" if name in present else "is missing"
            raise StoreError(f"the backup {source} is damaged: {name} {fault}")
    return manifest


def copy_file(name: str | Path, source: Path, target: Path) -> None:
    """Copy a file from one folder to the same path below another, keeping its time."""
    (target / name).parent.mkdir(0o700, parents=True, exist_ok=True)
    status = (source / name).stat()
    shutil.copyfile(source / name, target / name)
    os.utime(target / name, ns=(status.st_atime_ns, status.st_mtime_ns))


def files_in(folder: Path) -> list[Path]:
    """Return the regular files at any depth."""
    return sorted(path for path in folder.rglob("*") if path.is_file())


@contextlib.contextmanager
def staging(state: Path, owner: os.stat_result) -> Iterator[Path]:
    """Yield an empty folder for the files of a restore, which is pending once the block ends."""
    draft = state / _DRAFT
    shutil.rmtree(draft, ignore_errors=True)
    try:
        draft.mkdir(0o700)
        (draft / "new").mkdir(0o700)
        yield draft / "new"
        for path in [draft, *draft.rglob("*")]:
            give(path, owner)
        _seal(draft)
        draft.rename(state / _PENDING)
        flush(state)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def pending_folders(state: Path) -> tuple[Path, Path]:
    """Return the folder around the staged files, and the one for the files that they replace."""
    (state / _PENDING / "old").mkdir(0o700, exist_ok=True)
    return state / _PENDING, state / _PENDING / "old"


def finish_restore(state: Path) -> Path | None:
    """Move the files of a pending restore into place, and return where the replaced ones are."""
    pending = state / _PENDING
    if not pending.exists():
        return None
    for file in files_in(pending / "new"):
        name = file.relative_to(pending / "new")
        for folder in reversed(name.parents):
            (pending / "old" / folder).mkdir(0o700, exist_ok=True)
            if not (state / folder).exists():
                (state / folder).mkdir(0o700)
                give(state / folder, pending.stat())
        # SQLite would replay the old database's write-ahead log into the new one.
        for suffix in ("", *JOURNALS):
            with contextlib.suppress(FileNotFoundError):
                os.rename(f"{state / name}{suffix}", f"{pending / 'old' / name}{suffix}")
        flush((state / name).parent)
        file.rename(state / name)
        flush((state / name).parent)
    replaced = None
    if files_in(pending / "old"):
        replaced = state / f"replaced-{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}"
        (pending / "old").rename(replaced)
    shutil.rmtree(pending)
    flush(state)
    return replaced


def refuse_unfinished_restore(state: Path) -> None:
    """Raise StoreError if the folder holds a mixture of restored files and older ones."""
    if os.path.exists(state / _PENDING):
        raise StoreError(
            f"a restore of {state} was interrupted or is under way: run `wikibridge restore` again"
        )


def give(path: Path, owner: os.stat_result) -> None:
    """What root restores must belong to the user who runs the daemon."""
    if os.geteuid() == 0:
        os.chown(path, owner.st_uid, owner.st_gid, follow_symlinks=False)


def _seal(folder: Path) -> None:
    """Make everything in a folder private, and flush it to disk."""
    for path in [*folder.rglob("*"), folder]:
        path.chmod(0o700 if path.is_dir() else 0o600)
        flush(path)


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
