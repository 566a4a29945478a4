"""Fetching, unpacking and verifying a dataset."""

import hashlib
import shutil
import sys
import tarfile
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from dgfreq.datasets.base import Dataset, Source
from dgfreq.errors import DatasetError, UserError, listing
from dgfreq.files import digest, lock_on, make_writable_folder


def verify(dataset: Dataset) -> str:
    """Decode every image and check the counts and split lists. Returns a summary."""
    data = dataset.load()
    if dataset.side_files():
        dataset.official_validation()
    count = len(data.labels) + sum(len(part.labels) for part in data.corruptions.values())
    state = "differs from the published one" if data.partial else "is complete"
    summary = f"{dataset.name} {state}: {count} images, fingerprint {data.fingerprint}."
    return "\n".join([*(f"note: {note}" for note in dataset.notes), summary])


def _fetch(source: Source, folder: Path) -> Path:
    import gdown

    path = folder / digest(source.url)
    print(f"Downloading {source.url}", file=sys.stderr)
    try:
        gdown.download(source.url, str(path), resume=True, use_cookies=False)
    except Exception as error:  # gdown's types differ by version, and it lets requests' through.
        raise DatasetError(" ".join(str(error).split())[:400]) from None
    return path


def _unpack(archive: Path, folder: Path) -> None:
    def check(names: Sequence[str], size: int) -> None:
        for name in names:
            path = PurePosixPath(name.replace("\\", "/"))
            if path.is_absolute() or ".." in path.parts:
                raise DatasetError(f"its entry {name!r} points outside the archive")
        if size > shutil.disk_usage(folder).free:
            raise UserError(f"Unpacking needs {size / 2**30:.1f} GiB, which {folder.parent} lacks.")

    try:
        if tarfile.is_tarfile(archive):
            with tarfile.open(archive) as tar:
                check(tar.getnames(), sum(member.size for member in tar))
                tar.extractall(folder, filter="data")
        elif zipfile.is_zipfile(archive):
            with zipfile.ZipFile(archive) as file:
                check(file.namelist(), sum(entry.file_size for entry in file.infolist()))
                file.extractall(folder)
        else:
            raise DatasetError(
                "it is not a whole zip or tar archive; Drive sends a web page instead when a "
                "file's quota is used up or its link is dead"
            )
    except (tarfile.TarError, zipfile.BadZipFile, EOFError, zlib.error) as error:
        raise DatasetError(f"it cannot be unpacked: {error}") from None


def _install(dataset: Dataset, archive: Path, checksums: set[str], work: Path) -> str:
    """Unpack and verify out of sight, and only then give the folder its name."""
    staging = work / "unpacked"
    shutil.rmtree(staging, ignore_errors=True)
    staging.mkdir()
    try:
        _unpack(archive, staging)
        with archive.open("rb") as file:
            if checksums and hashlib.file_digest(file, "md5").hexdigest() not in checksums:
                print(
                    "note: the archive's checksum is new; checking its contents.", file=sys.stderr
                )
        staged = type(dataset)(staging, allow_partial=dataset.allow_partial)
        summary, root = verify(staged), staged.root()
        # Beside the dataset, because DomainBed would take a folder inside it for a domain.
        for path in staged.side_files():
            (lists := dataset.data_dir / f"{dataset.DIRECTORY}_splits").mkdir(exist_ok=True)
            if not (lists / path.name).exists():
                path.rename(lists / path.name)
        root.rename(dataset.data_dir / dataset.DIRECTORY)
        return summary
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def download(dataset: Dataset, data_dir: Path, archive: Path | None, urls: Sequence[str]) -> str:
    """Put the dataset into `data_dir`, from `archive`, `urls` or its own sources in turn."""
    sources = [Source(url) for url in urls] or dataset.SOURCES
    if not dataset.DIRECTORY or not (archive or sources):
        raise UserError(f"{dataset.name} has nothing to download. See datasets/README.md.")
    if archive and not archive.is_file():
        raise UserError(f"--archive {archive} is not a file.")
    work = data_dir / ".dgfreq-download" / dataset.DIRECTORY
    make_writable_folder(work, "Choose another --data_dir.")
    with lock_on(work):
        if _is_there(dataset):
            return f"Already in {data_dir}. {verify(dataset)}"
        print(f"Terms of {dataset.name}: {dataset.TERMS}", file=sys.stderr)
        checksums = {source.md5 for source in dataset.SOURCES if source.md5}
        if archive:
            try:
                return _install(dataset, archive, checksums, work)
            except DatasetError as error:
                raise DatasetError(f"{archive} was not installed: {error}") from None
        failures = []
        for source in sources:
            try:
                fetched = _fetch(source, work)
                try:
                    summary = _install(
                        dataset, fetched, {source.md5} if source.md5 else set(), work
                    )
                except DatasetError:
                    fetched.unlink()
                    raise
                fetched.unlink()
                return summary
            except DatasetError as error:
                failures.append(f"{source.url}: {error}")
    raise DatasetError(
        f"No source gave {dataset.name}:{listing(failures)}\nRun this again to resume, or fetch "
        "the archive with a browser and pass it as --archive FILE."
    )


def _is_there(dataset: Dataset) -> bool:
    try:
        dataset.root()
    except DatasetError:
        target = dataset.data_dir / dataset.DIRECTORY
        if target.exists() and any(target.iterdir()):
            raise DatasetError(
                f"{target} exists, but does not hold {dataset.name}. Move it aside first."
            ) from None
        return False
    return True
