"""Named corpora, through the real hub client and a server on this machine that answers as the hub does."""

import gzip
import hashlib
import io
import json
import os
import shlex
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pyarrow
import pyarrow.parquet
import pytest
from support import documents_in, message_of, prose, refused, run, spawn

from benchmarks.harness import free_port
from gptkiln.corpus import sources


def texts(label):
    return [f"{label} {prose(3, seed)}" for seed in range(20)]


def parquet(label):
    pyarrow.parquet.write_table(pyarrow.table({"text": texts(label)}), sink := io.BytesIO())
    return sink.getvalue()


def json_gz(label):
    return gzip.compress("".join(json.dumps({"content": text}) + "\n" for text in texts(label)).encode())


SETS = {
    "roneneldan/TinyStories": {
        "README.md": b"# Card",
        "TinyStories-train.txt": b"the same again",
        **{f"data/train-0000{i}-of-00003-2d5a.parquet": parquet(f"T{i}") for i in range(3)},
        "data/validation-00000-of-00001-869c.parquet": parquet("V"),
        "data/test-00000-of-00001.parquet": parquet("X"),
    },
    "codeparrot/codeparrot-train-v2-near-dedup": {"file-000000000001.json.gz": json_gz("T0")},
    "codeparrot/codeparrot-valid-v2-near-dedup": {"file-000000000054.json.gz": json_gz("V")},
    "owner/talk-valid": {"data/train-00000-of-00001.parquet": parquet("V")},
    "owner/talk": {f"data/{split}-00000-of-00001.parquet": parquet(split) for split in ("train_gen", "train_sft")},
    "owner/plain": {f"{i}.jsonl.gz": json_gz(f"T{i}") for i in range(3)} | {"dataset_infos.json": b"{}"},
}
COMMIT = "a" * 40
PAGE = 2  # the hub cuts a list of files short too, and gives the whole only in pages


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        repo, _, name = path.removeprefix("/api").removeprefix("/datasets/").partition(f"/resolve/{COMMIT}/")
        body = SETS.get(repo, {}).get(name)
        if path.startswith("/api") and repo in SETS:
            siblings = [{"rfilename": name, "size": len(content)} for name, content in SETS[repo].items()]
            body = json.dumps({"id": repo, "sha": COMMIT, "siblings": siblings[:PAGE]}).encode()
        files, start = SETS.get(repo.removesuffix(f"/tree/{COMMIT}"), {}), int(self.path.partition("?from=")[2] or 0)
        if is_tree := "/tree/" in path and bool(files):
            listed = [
                {"type": "file", "path": name, "size": len(content), "oid": "0"} for name, content in files.items()
            ]
            listed.insert(0, {"type": "directory", "path": "data", "oid": "0"})
            body = json.dumps(listed[start : start + PAGE]).encode()
        self.send_response(200 if body else 404)
        if is_tree and start + PAGE < len(listed):
            self.send_header("Link", f'<http://{self.headers["Host"]}{path}?from={start + PAGE}>; rel="next"')
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha1(body or b"").hexdigest())
        self.send_header("Content-Length", str(len(body or b"")))
        self.end_headers()
        if self.command == "GET" and body:
            self.server.fetched += [name] if name else []
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.fetched = []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def prepare_from(port, *arguments):
    settings = {"HF_ENDPOINT": f"http://127.0.0.1:{port}", "HF_HOME": os.path.abspath("cache"), "HF_HUB_OFFLINE": "0"}
    return spawn("prepare", *arguments, "--out", "d", env=os.environ | settings)


def labels(split):
    return {text.split()[0] for text in documents_in("d", split) if " " in text}


@pytest.mark.parametrize(
    ("source", "training"),
    [("tinystories", {"T0", "T1", "T2"}), ("hf:roneneldan/TinyStories", {"T0", "T1", "T2"}), ("codeparrot", {"T0"})],
)
def test_a_set_keeps_its_own_validation_split(hub, source, training):
    result = prepare_from(hub.server_port, source)
    assert result.returncode == 0, result.stderr
    assert (labels("train"), labels("val")) == (training, {"V"})


@pytest.mark.parametrize(("source", "files"), [("tinystories", 2), ("hf:owner/plain", 1)])
def test_only_the_files_that_max_tokens_needs_are_fetched(hub, source, files):
    result = prepare_from(hub.server_port, source, "--max_tokens", 300)
    assert result.returncode == 0, result.stderr
    assert (len(hub.fetched), labels("train")) == (files, {"T0"})


def test_a_repository_of_validation_data_is_not_trained_on_and_two_training_splits_are_a_message(hub):
    advice = message_of(prepare_from(hub.server_port, "hf:owner/talk"))
    assert "train_gen, train_sft" in advice
    result = prepare_from(hub.server_port, shlex.split(advice)[-1], "hf:owner/talk-valid")
    assert result.returncode == 0, result.stderr
    assert labels("train") == {"train_sft"} and "V" in labels("val")


def test_no_network_and_no_such_set_are_messages(hub):
    assert "roneneldan/TinyStories" in message_of(prepare_from(free_port(), "tinystories"))
    assert "owner/missing" in message_of(prepare_from(hub.server_port, "hf:owner/missing"))


def test_shakespeare_is_checked_against_its_hash(hub, monkeypatch, tmp_path):
    url = f"http://127.0.0.1:{hub.server_port}/datasets/roneneldan/TinyStories/resolve/{COMMIT}/TinyStories-train.txt"
    monkeypatch.setattr(sources, "SHAKESPEARE_URL", url)
    monkeypatch.setattr("huggingface_hub.cached_assets_path", lambda name: tmp_path)
    assert "no longer Tiny Shakespeare" in refused("prepare", "shakespeare")
    monkeypatch.setattr(sources, "SHAKESPEARE_SHA256", hashlib.sha256(b"the same again").hexdigest())
    run("prepare", "shakespeare", "--tokenizer", "char")
    assert documents_in("data/shakespeare", "train") == ["the same aga"]
