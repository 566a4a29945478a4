"""Fetching, installing and verifying a dataset. A download that broke off is resumed."""

import hashlib
import os
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from dgfreq.datasets.archives import unpack
from dgfreq.datasets.base import Dataset, Source
from dgfreq.datasets.parquet import require_pyarrow
from dgfreq.datasets.progress import progress
from dgfreq.errors import DatasetError, UserError, listing
from dgfreq.files import digest, lock_on, make_writable_folder

# How many seconds a server may stay silent.
PATIENCE = 30
_HUB = "hf://datasets/"


def _reason(error: Exception) -> str:
    text = " ".join(str(error).split())[:400]
    return f"the server sent nothing for {PATIENCE} s" if "timed out" in text.lower() else text


def _parquet_urls(repository: str) -> list[str]:
    """The Parquet files of a dataset on Hugging Face, all of one commit."""
    from huggingface_hub import HfApi, hf_hub_url

    require_pyarrow()
    hub = HfApi(os.environ.get("HF_ENDPOINT"), token=False)
    try:
        info = hub.dataset_info(repository, timeout=PATIENCE)
    except Exception as error:  # The types depend on the HTTP library of the client's version.
        raise DatasetError(_reason(error)) from None
    names = sorted(f.rfilename for f in info.siblings or () if f.rfilename.endswith(".parquet"))
    if not names:
        raise DatasetError("it has no Parquet files")
    return [
        hf_hub_url(repository, name, repo_type="dataset", revision=info.sha, endpoint=hub.endpoint)
        for name in names
    ]


def _download(url: str, path: Path) -> None:
    import gdown

    with progress("Downloading", None, "MB") as report:
        gdown.download(
            url,
            str(path),
            quiet=True,
            resume=True,
            use_cookies=False,
            timeout=PATIENCE,
            progress=lambda done, total: report(done // 10**6, total and total // 10**6),
        )


def _fetch_file(url: str, work: Path) -> Path:
    from gdown.exceptions import DownloadError

    (folder := work / digest(url)).mkdir(exist_ok=True)
    name = url.rpartition("/")[2]
    path = folder / (name if name.endswith(".txt") else "archive")
    if path.exists():
        return path
    print(f"Downloading {url}", file=sys.stderr, flush=True)
    try:
        try:
            _download(url, path)
        except DownloadError as error:
            if "byte range" not in str(error):
                raise
            print("The server cannot resume, so the download starts again.", file=sys.stderr)
            for partial in folder.iterdir():
                partial.unlink()
            _download(url, path)
    except Exception as error:  # gdown lets the errors of requests through.
        raise DatasetError(_reason(error)) from None
    return path


def _fetch(source: Source, work: Path) -> list[Path]:
    """The source's files, in the folder `work`. Those that are there already are kept."""
    urls = [source.url, *source.more_urls]
    if source.url.startswith(_HUB):
        urls = _parquet_urls(source.url.removeprefix(_HUB))
    return [_fetch_file(url, work) for url in urls]


def verify(dataset: Dataset) -> str:
    """Decode every image and check the counts and split lists. Returns a summary."""
    data = dataset.load()
    if dataset.side_files():
        dataset.official_validation()
    count = len(data.labels) + sum(len(part.labels) for part in data.corruptions.values())
    state = "differs from the published one" if data.partial else "is complete"
    summary = f"{dataset.title} {state}: {count} images, fingerprint {data.fingerprint}."
    notes = [f"note: {note}" for note in dataset.notes]
    return "\n".join([*notes, *(f"caveat: {text}" for text in data.caveats.values()), summary])


def _install(
    dataset: Dataset, files: Sequence[Path], md5s: Sequence[str | None], work: Path
) -> str:
    """Unpack and verify the files out of sight, and only then give their folder its name."""
    shutil.rmtree(staging := work / "unpacked", ignore_errors=True)
    staging.mkdir()
    try:
        for number, file in enumerate(files):
            try:
                unpack(file, staging, number)
            except DatasetError:
                if file.parent.parent == work:  # We fetched it, and the next try does so anew.
                    file.unlink()
                raise
        with files[0].open("rb") as content:
            if any(md5s) and hashlib.file_digest(content, "md5").hexdigest() not in md5s:
                print(
                    "note: the archive's checksum is new; checking its contents.", file=sys.stderr
                )
        staged = type(dataset)(staging, allow_partial=dataset.allow_partial)
        staged.arrange()
        summary, root = verify(staged), staged.root()
        # Beside the dataset, because DomainBed would take a folder inside it for a domain.
        for path in staged.side_files():
            (lists := dataset.data_dir / f"{dataset.DIRECTORY}_splits").mkdir(exist_ok=True)
            if not (lists / path.name).exists():
                path.rename(lists / path.name)
        return summary.replace(str(root), str(root.rename(dataset.data_dir / dataset.DIRECTORY)))
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def download(dataset: Dataset, data_dir: Path, files: Sequence[Path], urls: Sequence[str]) -> str:
    """Put the dataset into `data_dir`: from all `files`, or from `urls` or its sources in turn."""
    sources = [Source(url) for url in urls] or dataset.SOURCES
    if not dataset.DIRECTORY or not (files or sources):
        raise UserError(f"{dataset.name} has nothing to download. See datasets/README.md.")
    if missing := [file for file in files if not file.is_file()]:
        raise UserError(f"--archive {missing[0]} is not a file.")
    work = data_dir / ".dgfreq-download" / dataset.DIRECTORY
    make_writable_folder(work, "Choose another --data_dir.")
    with lock_on(work):
        if _is_there(dataset):
            return f"Already in {data_dir}. {verify(dataset)}"
        print(f"Terms of {dataset.name}: {dataset.TERMS}", file=sys.stderr)
        if files:
            try:
                return _install(dataset, files, [source.md5 for source in dataset.SOURCES], work)
            except DatasetError as error:
                names = ", ".join(map(str, files))
                raise DatasetError(
                    f"{dataset.name} was not installed from {names}: {error}"
                ) from None
        failures = []
        for source in sources:
            try:
                summary = _install(dataset, _fetch(source, work), [source.md5], work)
            except DatasetError as error:
                failures.append(f"{source.url}: {error}")
                continue
            for fetched in [path for path in work.iterdir() if path.is_dir()]:
                shutil.rmtree(fetched)
            return summary
    raise DatasetError(
        f"No source gave {dataset.name}:{listing(failures)}\nRun this again to resume, or fetch "
        "the files with a browser and pass each as --archive FILE. "
        f"Any download is kept for the next try. To drop it, delete {work}."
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
