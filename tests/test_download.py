import http.server
import io
import shutil
import tarfile
import threading
import zipfile

import pytest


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
            body = b"<html>Quota exceeded</html>" if self.path == "/quota" else archive
            start = int(self.headers.get("Range", "bytes=0-")[6:].partition("-")[0])
            site.starts.append(start)
            self.send_response(404 if self.path == "/dead" else 206 if start else 200)
            self.send_header("Content-Length", str(len(body) - start))
            if start:
                self.send_header("Content-Range", f"bytes {start}-{len(body) - 1}/{len(body)}")
            self.end_headers()
            if self.path != "/dead":
                self.wfile.write(body[start : len(body) // 2 if site.flaky else None])

        def log_message(self, *_):
            pass

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as site:
        site.url, site.starts, site.flaky = f"http://127.0.0.1:{site.server_port}", [], False
        threading.Thread(target=site.serve_forever, daemon=True).start()
        yield site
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
