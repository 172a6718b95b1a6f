"""Model names. The Hub is a stand-in that fills a cache of the real layout."""

from pathlib import Path

import huggingface_hub
import pytest

import nybble
from nybble import hub

GGUFS = [
    *("mmproj-F16.gguf", "m-BF16.gguf", "m-F16.gguf", "m-Q4_K_M.gguf", "m-UD-Q4_K_M.gguf", "m-Q2_K_L.gguf"),
    *("m.q2_k.gguf", "m-UD-Q2_K_XL.gguf", "Q8_0/m-Q8_0-00001-of-00002.gguf", "Q8_0/m-Q8_0-00002-of-00002.gguf"),
]
CHECKPOINT = ["config.json", "tokenizer.json", "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
UNWANTED = ["consolidated.safetensors", "pytorch_model.bin", "onnx/model.onnx", "modeling.py"]


class Hub:
    def __init__(self, cache):
        self.snapshot = cache / "models--org--repo" / "snapshots" / "abc"
        self.files, self.downloaded, self.online, self.interrupt_at = GGUFS, [], True, None

    def list(self, repo):
        if not self.online:
            raise ConnectionError("Name or service not known\nand more")
        return self.files

    def download(self, repo, name):
        if name == self.interrupt_at:
            raise KeyboardInterrupt
        self.downloaded.append(name)
        (self.snapshot / name).parent.mkdir(parents=True, exist_ok=True)
        (self.snapshot / name).touch()
        return str(self.snapshot / name)


@pytest.fixture(autouse=True)
def remote(tmp_path, monkeypatch):
    remote = Hub(tmp_path / "cache")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(huggingface_hub, "list_repo_files", remote.list)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", remote.download)
    return remote


@pytest.mark.parametrize(
    ("tag", "files"),
    [
        ("", ["m-Q4_K_M.gguf"]),
        (":f16", ["m-F16.gguf"]),
        (":Q2_K", ["m.q2_k.gguf"]),
        (":Q2_K_XL", ["m-UD-Q2_K_XL.gguf"]),
        (":m-UD-Q4_K_M.gguf", ["m-UD-Q4_K_M.gguf"]),
        (":Q8_0", GGUFS[-2:]),
    ],
)
def test_a_tag_picks_one_model_and_then_works_offline(remote, tag, files):
    assert hub.resolve(f"org/repo{tag}") == remote.snapshot / files[0]
    remote.online = False
    assert hub.resolve(f"org/repo{tag}") == remote.snapshot / files[0]
    assert remote.downloaded == files


def test_what_is_cached_stands_in_for_the_default_only_offline(remote):
    hub.resolve("org/repo:F16")
    remote.online = False
    assert hub.resolve("org/repo").name == "m-F16.gguf"
    remote.online = True
    assert hub.resolve("org/repo").name == "m-Q4_K_M.gguf"


@pytest.mark.parametrize("name", ["org/repo", "org/repo:Q4_K_M"])
def test_a_checkpoint_brings_only_what_is_needed(remote, name):
    remote.files = CHECKPOINT + UNWANTED
    assert hub.resolve(name) == hub.resolve(name) == remote.snapshot
    assert remote.downloaded == CHECKPOINT


@pytest.mark.parametrize(("files", "name"), [(CHECKPOINT, "org/repo"), (GGUFS, "org/repo:Q8_0")])
def test_an_interrupted_download_does_not_pass_for_whole(remote, files, name):
    remote.files, remote.interrupt_at = files, files[-1]
    with pytest.raises(KeyboardInterrupt):
        hub.resolve(name)
    remote.online = False
    with pytest.raises(nybble.ResourceError, match=r"could not be downloaded: Name or service not known$"):
        hub.resolve(name)


def test_an_absent_tag_lists_the_choices():
    with pytest.raises(nybble.InputError, match=r"no Q4_K model.*m-Q4_K_M\.gguf"):
        hub.resolve("org/repo:Q4_K")


@pytest.mark.parametrize("name", ["m.gguf", "models/m.gguf", "./a/b", "/no/such", "~nobody-here/m", Path("a/b")])
def test_a_mistyped_path_is_called_that(name):
    with pytest.raises(nybble.InputError, match=r"no such file or folder$"):
        hub.resolve(name)


def test_local_folders(tmp_path):
    with pytest.raises(nybble.InputError, match="holds no GGUF"):
        hub.resolve(tmp_path)
    for name in ("mmproj.gguf", "a.gguf"):
        (tmp_path / name).touch()
    assert hub.resolve(tmp_path) == hub.resolve(str(tmp_path / "a.gguf")) == tmp_path / "a.gguf"
    (tmp_path / "b.gguf").touch()
    with pytest.raises(nybble.InputError, match=r"several models.*a\.gguf, b\.gguf"):
        hub.resolve(tmp_path)
    (tmp_path / "model.safetensors").touch()
    assert hub.resolve(tmp_path) == hub.resolve(f"{tmp_path}:Q4_K_M") == tmp_path
    assert hub.resolve(f"{tmp_path}:b") == tmp_path / "b.gguf"
    with pytest.raises(nybble.InputError, match="only a folder or a repo takes a tag"):
        hub.resolve(f"{tmp_path}/a.gguf:Q4_K_M")
