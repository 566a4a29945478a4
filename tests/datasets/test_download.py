import http.server
import importlib
import io
import json
import shutil
import sys
import tarfile
import threading
import zipfile

import pytest

from dgfreq.datasets import PACS, Source
from dgfreq.errors import DatasetError


@pytest.fixture(scope="module")
def archive(unpack):
    """The PACS sample as Dassl packs it."""
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as file:
        for path in unpack("pacs_sample").glob("PACS/*/*/*"):
            file.write(path, "pacs/images/" + "/".join(path.parts[-3:]))
        for path in unpack("pacs_splits").glob("*/*.txt"):
            file.write(path, f"pacs/splits/{path.name}")
    return buffer.getvalue()


@pytest.fixture
def server(archive, monkeypatch):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            body = site.pages.get(self.path, archive)
            start = int(self.headers.get("Range", "bytes=0-")[6:].partition("-")[0])
            site.starts.append(start)
            if self.path == "/no-range":
                start = 0
            self.send_response(404 if self.path == "/dead" else 206 if start else 200)
            self.send_header("Content-Length", str(len(body) - start))
            if start:
                self.send_header("Content-Range", f"bytes {start}-{len(body) - 1}/{len(body)}")
            self.end_headers()
            if self.path == "/stalled":
                ended.wait()
            elif self.path != "/dead":
                self.wfile.write(body[start : len(body) // 2 if site.flaky else None])

        def log_message(self, *_):
            pass

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as site:
        site.url, site.starts, site.flaky = f"http://127.0.0.1:{site.server_port}", [], False
        site.pages, ended = {"/quota": b"<html>Quota exceeded</html>"}, threading.Event()
        threading.Thread(target=site.serve_forever, daemon=True).start()
        yield site
        ended.set()
        site.shutdown()


def visible(folder):
    return sorted(path.name for path in folder.iterdir() if not path.name.startswith("."))


def test_a_quota_page_is_explained_and_the_next_source_is_used(call, server, tmp_path):
    flags = ("download", "PACS", "--data_dir", tmp_path, "--allow_partial_data")
    flags += ("--url", f"{server.url}/dead", "--url", f"{server.url}/quota")
    message = call(*flags, status=1)
    assert all(words in message for words in ("quota is used up", "--archive", "Terms of PACS"))
    assert visible(tmp_path) == []
    assert "560 images" in call(*flags, "--url", f"{server.url}/good")
    assert visible(tmp_path) == ["PACS", "PACS_splits"]
    assert visible(tmp_path / "PACS") == ["art_painting", "cartoon", "photo", "sketch"]
    assert "Already in" in call(*flags)


def test_a_broken_download_resumes(call, server, tmp_path):
    flags = (
        *"download PACS --data_dir".split(),
        tmp_path,
        "--allow_partial_data",
        "--url",
        f"{server.url}/good",
    )
    server.flaky = True
    call(*flags, status=1)
    assert visible(tmp_path) == []
    server.flaky = False
    assert "560 images" in call(*flags)
    assert server.starts[-1] > 0


def test_an_archive_is_verified_before_it_gets_its_name(call, archive, tmp_path):
    (file := tmp_path / "by hand.zip").write_bytes(archive)
    flags = ("download", "PACS", "--data_dir", tmp_path / "data", "--archive", file)
    assert "should have 2048" in call(*flags, status=1)
    assert visible(tmp_path / "data") == []
    call(*flags, "--allow_partial_data")
    assert file.exists()
    shutil.rmtree(tmp_path / "data" / "PACS" / "photo")
    assert "lacks the domain" in call(*flags[:4], "--verify", status=1)


@pytest.mark.parametrize("kind", ["zip", "tar", "link"])
def test_nothing_is_unpacked_outside(call, tmp_path, kind):
    path = tmp_path / "bad"
    if kind == "zip":
        with zipfile.ZipFile(path, "w") as file:
            file.writestr("../../../escaped", "x")
    else:
        member = tarfile.TarInfo("PACS" if kind == "link" else "../../../escaped")
        if kind == "link":
            member.type, member.linkname = tarfile.SYMTYPE, str(tmp_path)
        with tarfile.open(path, "w") as file:
            file.addfile(member)
    assert "not installed" in call(
        "download", "PACS", "--data_dir", tmp_path / "data", "--archive", path, status=1
    )
    assert visible(tmp_path / "data") == []


def pacs_flags(data_dir, *urls):
    flags = ["download", "PACS", "--data_dir", data_dir, "--allow_partial_data"]
    return flags + [word for url in urls for word in ("--url", url)]


@pytest.mark.slow
def test_a_server_that_cannot_resume_is_read_from_the_start(call, server, tmp_path):
    server.flaky = True
    call(*pacs_flags(tmp_path, f"{server.url}/no-range"), status=1)
    server.flaky = False
    assert "560 images" in call(*pacs_flags(tmp_path, f"{server.url}/no-range"))
    assert not list(tmp_path.glob(".dgfreq-download/PACS/*/*"))


def test_a_stalled_server_is_given_up(call, server, tmp_path, monkeypatch):
    monkeypatch.setattr("dgfreq.datasets.download.PATIENCE", 0.3)
    message = call(*pacs_flags(tmp_path, f"{server.url}/stalled"), status=1)
    assert "the server sent nothing for 0.3 s" in message


@pytest.mark.slow
def test_a_whole_download_with_other_counts_is_not_fetched_twice(call, server, tmp_path):
    flags = ("download", "PACS", "--data_dir", tmp_path, "--url", f"{server.url}/good")
    assert "download is kept" in call(*flags, status=1)
    call(*flags, "--allow_partial_data")
    assert server.starts == [0]


def test_a_tar_needs_no_extraction_filter(call, unpack, tmp_path, monkeypatch):
    # Python 3.11.2 has none.
    monkeypatch.delattr(tarfile.TarFile, "extractall")
    with tarfile.open(path := tmp_path / "pacs.tar", "w") as file:
        file.add(unpack("pacs_sample") / "PACS", "./kfold")
    assert "560 images" in call(*pacs_flags(tmp_path / "data"), "--archive", path)


def parquet(paths, columns):
    """Images as Hugging Face's `datasets` stores them, with the labels' names in the metadata."""
    import pyarrow.parquet

    classes = sorted({path.parent.name for path in paths}, reverse=True)
    rows = [
        {"domain": path.parts[-3], "label": classes.index(path.parent.name)} | columns(path)
        for path in paths
    ]
    about = {"info": {"features": {"label": {"names": classes, "_type": "ClassLabel"}}}}
    table = pyarrow.Table.from_pylist(rows, metadata={"huggingface": json.dumps(about)})
    pyarrow.parquet.write_table(table, buffer := io.BytesIO())
    return buffer.getvalue()


@pytest.mark.parametrize("names", ["in the image", "in a column", "lost"])
@pytest.mark.slow
def test_hugging_face_is_the_second_source(call, server, unpack, tmp_path, monkeypatch, names):
    def columns(path):
        image = {"bytes": path.read_bytes(), "path": path.name if names == "in the image" else None}
        if names == "in a column":
            return {"image": image, "image_path": "/".join(path.parts[-3:])}
        return {"image": image}

    paths, commit = sorted(unpack("pacs_sample").glob("PACS/*/*/*"))[::-1], "a" * 40
    files = {f"data/train-{n}.parquet": parquet(paths[n::2], columns) for n in range(2)}
    siblings = [{"rfilename": name} for name in ("README.md", *files)]
    about = {"id": "flwrlabs/pacs", "sha": commit, "siblings": siblings}
    server.pages["/api/datasets/flwrlabs/pacs"] = json.dumps(about).encode()
    for name, content in files.items():
        server.pages[f"/datasets/flwrlabs/pacs/resolve/{commit}/{name}"] = content
    monkeypatch.setenv("HF_ENDPOINT", server.url)
    assert PACS.SOURCES[1].url == "hf://datasets/flwrlabs/pacs"
    monkeypatch.setattr(PACS, "SOURCES", (Source(f"{server.url}/quota"), PACS.SOURCES[1]))

    assert "should have 2048" in call(*pacs_flags(tmp_path)[:-1], status=1)
    text = call(*pacs_flags(tmp_path))
    original = PACS(unpack("pacs_sample"), allow_partial=True).load()
    assert "560 images" in text
    assert (original.fingerprint in text) == (names != "lost")
    assert ("lacks the original file names" in text) == (names == "lost")


def test_parquet_without_pyarrow_gets_the_command(call, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    (file := tmp_path / "train.parquet").write_bytes(b"PAR1")
    message = call(*pacs_flags(tmp_path / "data"), "--archive", file, status=1)
    assert 'pip install ".[huggingface]"' in message


def test_a_parquet_file_writes_nothing_outside(call, unpack, tmp_path):
    paths = sorted(unpack("pacs_sample").glob("PACS/*/*/*"))[:1]
    content = parquet(paths, lambda _: {"domain": "..", "image": {"bytes": b"", "path": "a.png"}})
    (file := tmp_path / "train.parquet").write_bytes(content)
    assert "cannot be the name" in call(*pacs_flags(tmp_path / "data"), "--archive", file, status=1)


def test_a_download_that_names_no_dataset_tries_each_of_domainbeds(call, tmp_path, monkeypatch):
    def download(dataset, *args):
        tried.append(dataset.name)
        if dataset.name == "VLCS":
            raise DatasetError("No source gave VLCS.")
        return ""

    tried = []
    monkeypatch.setattr(importlib.import_module("dgfreq.datasets.download"), "download", download)
    assert "No source gave VLCS" in call("download", f"--data_dir={tmp_path}", status=1)
    assert tried == ["VLCS", "PACS", "OfficeHome", "TerraIncognita", "DomainNet"]
