"""What people give in place of a model, on disk and on a stand-in for the hub."""

import json
import shutil
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import tiny
import torch
from huggingface_hub import constants, hf_api

import torch_tpu_bridge as ttb

POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'a' * 64}\nsize 123456\n"
COMMIT = "1" * 40


@pytest.fixture
def folder(tmp_path):
    tiny.save(folder := tmp_path / "my [model]")
    return folder


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"model.safetensors": POINTER}, r"model\.safetensors is a Git LFS pointer.*git lfs pull"),
        ({"model.safetensors": None, "pytorch_model.bin": POINTER}, r"pytorch_model\.bin is a Git LFS pointer"),
        ({"model.safetensors": None, "pytorch_model.bin": ""}, r"pytorch_model\.bin: it ends early.*again"),
        ({"tokenizer.json": POINTER}, r"tokenizer\.json is a Git LFS pointer"),
        ({"config.json": '{\n"a": 1,\n}'}, r"config\.json is not valid JSON: .*line \d.*Mend it"),
        ({"config.json": "[]"}, r"config\.json does not hold a JSON object"),
        ({"config.json": "{}"}, r"config\.json of .*`model_type`"),
        ({"config.json": '{"model_type": "llama", "hidden_size": "wide"}'}, "'hidden_size' expected int.*Mend"),
        ({"config.json": '{"model_type": "lama"}'}, "model_type 'lama'.*spelling"),
        ({"tokenizer_config.json": "\ufeff{}"}, r"tokenizer_config\.json is not valid JSON.*no byte order mark"),
        ({"model.safetensors": None, "model-00001-of-00002.safetensors": ""}, r"shards, but not the \.index\.json"),
        ({"generation_config.json": "{"}, r"generation_config\.json is not valid JSON"),
        ({"config.json": None}, r"holds no config\.json.*save_pretrained"),
        ({"config.json": None, "q4.gguf": "GGUF"}, "GGUF is not read.*quantization"),
        ({"model.safetensors": None, "q4.gguf": "GGUF"}, "GGUF is not read"),
        ({"config.json": None, "adapter_config.json": "{}"}, "PEFT adapter.*base model, with adapter="),
        ({"config.json": None, "checkpoint-500/config.json": "{}"}, "Its folder checkpoint-500 has one"),
    ],
)
def test_names_what_is_wrong_with_a_folder_and_the_way_out(folder, files, message):
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).unlink() if text is None else (folder / name).write_text(text)
    with pytest.raises(ttb.CheckpointError, match=message):
        ttb.load(folder)


def test_names_a_pytorch_file_that_is_cut_off(folder):
    (folder / "model.safetensors").unlink()
    torch.save(tiny.make_module().state_dict(), file := folder / "pytorch_model.bin")
    file.write_bytes(file.read_bytes()[:-999])
    with pytest.raises(ttb.CheckpointError, match=r"pytorch_model\.bin: .*Download or copy it again"):
        ttb.load(folder)


def test_names_a_path_that_is_no_folder(folder):
    (folder / "q4.gguf").touch()
    cases = {"nothing": "no model folder at .*nothing", "config.json": "is a file. Give the folder", "q4.gguf": "GGUF"}
    for name, message in cases.items():
        with pytest.raises(ttb.CheckpointError, match=message):
            ttb.load(folder / name)


class Hub(BaseHTTPRequestHandler):
    """A repository is named for the error that it gives."""

    def do_GET(self):
        code = self.path.partition("/some/")[2].split("/")[0]
        listing = json.dumps([{"type": "file", "path": "q4.gguf", "size": 1, "oid": COMMIT}]) * ("/tree/" in self.path)
        self.send_response(200 if listing else int(code) if code.isdigit() else 401 if "Repo" in code else 404)
        self.send_header("X-Error-Code", code)
        self.send_header("Content-Length", str(len(listing)))
        self.end_headers()
        self.wfile.write(listing.encode())

    do_HEAD = do_GET


@pytest.fixture
def hub_at(monkeypatch, tmp_path):
    def point(port):
        address = f"http://127.0.0.1:{port}"
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(hf_api.api, "endpoint", address)

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr("huggingface_hub.utils._http.time.sleep", lambda _: pytest.fail("It waits to try again."))
    return point


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("RepoNotFound", "neither a folder here nor a model on the hub.*hf auth login"),
        ("GatedRepo", "is gated. Accept its terms.*hf auth login"),
        ("RevisionNotFound", "has no revision 'v2'"),
        ("403", "answers with HTTP 403. Check your access"),
        ("EntryNotFound", "GGUF is not read"),
    ],
)
def test_names_what_the_hub_refuses(hub_at, code, message):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        hub_at(server.server_port)
        try:
            with pytest.raises(ttb.CheckpointError, match=f"some/{code} .*{message}"):
                ttb.load(f"some/{code}", revision="v2")
        finally:
            server.shutdown()


def test_with_no_network_the_cache_serves_at_once_or_says_that_it_cannot(hub_at, folder, tmp_path):
    shutil.copytree(folder, (cached := tmp_path / "hub/models--some--model") / "snapshots" / COMMIT)
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text(COMMIT)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        hub_at(closed.getsockname()[1])
        tiny.assert_matches(ttb.load("some/model", tensor_parallel=1), tiny.make_module(), [3])
        (cached / "snapshots" / COMMIT / "model.safetensors").unlink()
        for name in "some/model", "some/other":
            with pytest.raises(ttb.CheckpointError, match=f"{name} .*hub is offline.*hf download"):
                ttb.load(name)
