"""Which files are fetched, by the real client from a hub on loopback."""

import hashlib
import io
import json
import re
import shlex
import socket
import threading
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import unquote, urlsplit

import huggingface_hub
import numpy as np
import pytest
from huggingface_hub import constants, file_download, hf_api, utils

import fpconv
from tests.checkpoints import contents, saved, sharded, weights

SHARDS = {
    "model-00001-of-00002.safetensors",
    "model-00002-of-00002.safetensors",
    "model.safetensors.index.json",
}
COMMIT = "1" * 40


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server.hub, unquote(urlsplit(self.path).path)
        api, files = path.removeprefix(f"/api/{hub.kind}s/org/model"), hub.files
        download = "/org/model/resolve/" if hub.kind == "model" else "/datasets/org/model/resolve/"
        hub.requests.append(f"{path} {self.headers['User-Agent']}")
        if hub.down:
            self.answer(503)
        elif hub.fault and re.search(hub.fault.path, path) and hub.fault.times:
            hub.fault.times -= 1
            self.answer(hub.fault.status, headers=hub.fault.headers)
        elif api.startswith("/tree/"):
            hub.revisions.append(api.removeprefix("/tree/"))
            listed = [
                {"type": "file", "path": n, "size": len(files[n]), "oid": self.etag(n)}
                for n in files
            ]
            self.answer(200, json.dumps(listed).encode())
        elif api != path:
            hub.revisions.append(api.removeprefix("/revision/") or "main")
            siblings = [{"rfilename": name} for name in files]
            self.answer(
                200, json.dumps({"id": "org/model", "sha": COMMIT, "siblings": siblings}).encode()
            )
        elif path.startswith(download):
            revision, name = path.removeprefix(download).split("/", 1)
            hub.revisions.append(revision)
            hub.fetched.add(name)
            self.answer(200, files[name], {"X-Repo-Commit": COMMIT, "ETag": self.etag(name)})
        else:
            self.answer(404, headers={"X-Error-Code": "RepoNotFound"})

    do_HEAD = do_GET

    def etag(self, name):
        return hashlib.sha1(self.server.hub.files[name]).hexdigest()

    def answer(self, status, body=b"", headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *args):
        pass


@pytest.fixture
def hub(here, monkeypatch):
    remote = sharded(here / "remote", [{"a": weights(3)}, {"b": weights(3)}])
    saved(remote / "vae/model.safetensors", {"v": weights(2)})
    files = {name: content for name, content in contents(remote).items() if content}
    unread = (
        "tokenizer.json",
        "pytorch_model.bin",
        "tf_model.h5",
        "onnx/model.onnx",
        "onnx/model.onnx.data",
    )
    files |= {name: f"{name} is never read".encode() for name in unread}
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.hub = SimpleNamespace(files=files, fetched=set(), revisions=[], requests=[])
    vars(server.hub).update(kind="model", down=False, fault=None, pauses=[])
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    address = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setattr(constants, "ENDPOINT", address)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(here / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(hf_api.api, "endpoint", address)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    template = address + "/{repo_id}/resolve/{revision}/{filename}"
    for module in (constants, file_download):  # old releases copy it into the second
        monkeypatch.setattr(module, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
    monkeypatch.setattr("time.sleep", server.hub.pauses.append)  # between retries
    strays, look_up = [], socket.getaddrinfo

    def only_the_mock(host, port, *args, **named):
        if (host, port) != server.server_address:
            strays.append(host)
            raise OSError("this test has only its own hub")
        return look_up(host, port, *args, **named)

    monkeypatch.setattr(socket, "getaddrinfo", only_the_mock)
    utils.disable_progress_bars()
    yield server.hub
    server.shutdown()
    server.server_close()
    assert not strays


def test_a_whole_model(run, hub, here):
    assert run("stats", "hf://org/model@refs/pr/3", "--json").json["totals"]["tensors"] == 3
    assert hub.fetched == {*SHARDS, "config.json", "vae/model.safetensors"}
    assert hub.revisions[0] == "refs/pr/3" and set(hub.revisions[1:]) == {COMMIT}
    (snapshot,) = here.glob("cache/*/snapshots/*")
    (snapshot / "stale.safetensors").write_text("from some other download")
    outcome = run("cast", "hf://models/org/model", "--to", "bf16")
    assert all(name in outcome.err for name in ("tf_model.h5", "pytorch_model.bin", "model.onnx"))
    copied = {"config.json", "tokenizer.json", "vae", "vae/model.safetensors"}
    assert set(contents(here / "model-bf16")) == SHARDS | copied


@pytest.mark.parametrize(
    ("inner", "fetched", "output"),
    [
        ("vae/model.safetensors", {"vae/model.safetensors"}, "model.bf16.safetensors"),
        ("vae", {"vae/model.safetensors"}, "vae-bf16"),
        ("model.safetensors.index.json", {*SHARDS, "config.json", "tokenizer.json"}, "model-bf16"),
    ],
)
def test_a_part_of_one(run, hub, inner, fetched, output):
    report = run("cast", f"hf://org/model@v1/{inner}", "--to", "bf16", "--json").json
    assert (hub.fetched, report["output"]) == (fetched, output)
    assert [revision for revision in hub.revisions if revision != COMMIT] == ["v1"]


@pytest.mark.parametrize("why", ["offline", "down"])
def test_without_the_hub_only_a_full_cache_will_do(run, hub, here, monkeypatch, why):
    hub.files["config.json"] = b'{"model_type": "llama"}'
    run("stats", "hf://org/model")
    hub.down = True
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", why == "offline")
    assert run("stats", "hf://org/model", "--json").json["totals"]["tensors"] == 3
    outcome = run("cast", "hf://org/model", "--to", "bf16")
    assert outcome.code == 1 and re.search("the cache lacks (a )?tokenizer", outcome.err)
    assert not (here / "model-bf16").exists()


def test_a_cache_with_no_list_of_files(run, hub, here):
    hub.files["model_index.json"] = b'{"vae": ["diffusers", "A"], "safety_checker": [null, null]}'
    huggingface_hub.hf_hub_download("org/model", "model_index.json")
    huggingface_hub.hf_hub_download("org/model", "pytorch_model.bin")
    hub.down = True
    outcome = run("cast", "hf://org/model", "--to", "bf16")
    assert outcome.code == 1 and "the cache lacks vae/" in outcome.err


def test_a_gate_fetches_what_lies_beside_the_weights(run, hub, here):
    hub.files["optimizer.pt"] = saved(here / "o.pt", {"m": weights(1) * float("nan")}).read_bytes()
    assert run("stats", "hf://org/model", "--json").json["unread"][0]["name"] == "optimizer.pt"
    outcome = run("stats", "hf://org/model", "--fail-on", "nan")
    assert outcome.code == 3 and "NaN in optimizer.pt/m" in outcome.err


def test_refusals(run, hub):
    run("stats", "hf://").refused("hf://org/model", code=2)
    run("stats", "hf://org/other").refused("hf://org/other", "check the name")
    run("stats", "hf://org/model/vae/model.safetensor").refused(
        "did you mean vae/model.safetensors"
    )


def test_no_progress_bar_stays_on_a_terminal(hub, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr("sys.stderr", terminal := Terminal())
    monkeypatch.setattr(utils.tqdm, "monitor_interval", 0)  # its thread would outlive the test
    utils.enable_progress_bars()
    fpconv.stats("hf://org/model")
    lines, row, column = defaultdict(str), 0, 0
    for piece in re.split(r"(\r|\n|\x1b\[A)", terminal.getvalue()):
        if piece in ("\r", "\n", "\x1b[A"):
            row, column = row + (piece == "\n") - (piece == "\x1b[A"), 0
        else:
            lines[row] = lines[row][:column] + piece + lines[row][column + len(piece) :]
            column += len(piece)
    assert "Fetching" in terminal.getvalue() and not "".join(lines.values()).strip()


def test_a_gate_does_not_pass_on_weights_that_were_not_fetched(run, hub):
    outcome = run("stats", "hf://org/model", "--fail-on", "nan", "--json")
    unread = {item["name"]: item["reason"] for item in outcome.json["unread"]}
    names = ("pytorch_model.bin", "tf_model.h5", "onnx/model.onnx")
    assert outcome.code == 3 and unread == dict.fromkeys(names, "it was not fetched")
    tip = shlex.split(outcome.err.rpartition(", add ")[2])
    assert run("stats", "hf://org/model", "--fail-on", "nan", *tip).code == 0
    assert run("cast", "hf://org/model", "--to", "bf16", "--fail-on", "nan").code == 0
    assert not hub.fetched & set(names)


def test_the_gate_of_diff_fetches_what_it_must_compare(run, hub, here):
    hub.files["training_args.bin"] = saved(here / "remote/training_args.bin", [1]).read_bytes()
    assert run("diff", "hf://org/model", "remote", "--tolerance", 0).code == 0


@pytest.mark.parametrize(("kind", "address"), [("model", "org"), ("dataset", "datasets/org")])
def test_a_data_set(hub, here, kind, address):
    hub.kind = kind
    np.save("x.npy", np.arange(3.0))
    hub.files = {"train/x.npy": (here / "x.npy").read_bytes(), "README.md": b"about"}
    assert fpconv.load(f"hf://{address}/model")["train/x"].tolist() == [0, 1, 2]
    assert hub.fetched == {"train/x.npy"}


def fault(path, status, times=1000, **headers):
    named = {name.replace("_", "-"): value for name, value in headers.items()}
    return SimpleNamespace(path=path, status=status, times=times, headers=named)


@pytest.mark.parametrize("path", ["/resolve/", "/org/model"])
def test_a_gated_model_says_so(run, hub, path):
    hub.fault = fault(path, 403, X_Error_Code="GatedRepo")
    run("stats", "hf://org/model").refused("gated", "hf auth login")


@pytest.mark.parametrize("path", ["/api/", "/tree/", "/resolve/"])
@pytest.mark.parametrize("status", [429, 503])
def test_a_busy_hub_is_asked_again(run, hub, path, status):
    hub.fault = fault(path, status, times=2)
    report = run("stats", "hf://org/model", "--json").json
    assert report["totals"]["tensors"] == 3 and hub.fault.times == 0
    assert not any("cannot be reached" in warning for warning in report["warnings"])


def test_a_hub_that_stays_busy_is_given_up_on(run, hub):
    hub.fault = fault("/api/", 429, Retry_After=7)
    run("stats", "hf://org/model").refused("limiting requests")
    assert hub.pauses.count(7) >= 3


def test_no_telemetry_is_sent(hub, monkeypatch):
    monkeypatch.setenv("AI_AGENT", "some-tool")
    fpconv.stats("hf://org/model")
    assert all("/org/model" in request for request in hub.requests)
    assert not re.search("torch/|agent/", " ".join(hub.requests))
    assert not constants.HF_HUB_DISABLE_TELEMETRY  # the program's own use of it is its own matter


def test_a_private_file_that_was_uploaded_is_not_passed_on(run, hub, here):
    hub.files[".env"] = b"KEY=1"
    assert ".env" in run("cast", "hf://org/model", "--to", "bf16").err
    assert ".env" not in hub.fetched | set(contents(here / "model-bf16"))


def test_a_cache_with_no_list_and_no_tokenizer_makes_no_model(run, hub):
    hub.files["config.json"] = b'{"model_type": "llama"}'
    for name in (*SHARDS, "config.json"):
        huggingface_hub.hf_hub_download("org/model", name)
    hub.down = True
    assert run("stats", "hf://org/model").code == 0
    outcome = run("cast", "hf://org/model", "--to", "bf16")
    assert outcome.code == 1 and "the cache lacks a tokenizer" in outcome.err
