import json
import shutil
from types import SimpleNamespace

import huggingface_hub
import numpy as np
import pytest
from huggingface_hub import constants, snapshot_download
from huggingface_hub.errors import CachedRepoTreeNotFoundError
from safetensors.numpy import save_file

from lanec.base.errors import Error
from lanec.weights.checkpoint import open_checkpoint, read_config


class Hub:
    """Stands in for huggingface_hub's requests, with one repository, `a/b`. The library reads the cache itself."""

    def __init__(self, root):
        self.remote, self.cache = root / "remote", root / "cache" / "models--a--b"
        self.snapshot = self.cache / "snapshots" / "c0ffee"
        self.remote.mkdir()
        self.failure, self.tree, self.calls = None, None, []

    def get_cached_repo_tree(self, repo_id, revision):
        assert (self.cache / "snapshots" / revision).is_dir()
        self.calls.append("tree")
        if self.tree is None:
            raise CachedRepoTreeNotFoundError
        return [SimpleNamespace(path=name) for name in self.tree]

    def list_repo_files(self, repo_id, revision=None):
        self.calls.append("request")
        if self.failure:
            raise self.failure
        return [path.relative_to(self.remote).as_posix() for path in self.remote.rglob("*") if path.is_file()]

    def snapshot_download(self, repo_id, revision, allow_patterns, local_files_only=False):
        self.calls.append("snapshot")
        if local_files_only:
            return snapshot_download(repo_id, allow_patterns=allow_patterns, local_files_only=True)
        for folder in (self.snapshot, self.cache / "refs", self.cache / ".no_exist" / "c0ffee"):
            folder.mkdir(parents=True, exist_ok=True)
        (self.cache / "refs" / "main").write_text("c0ffee")
        for name in allow_patterns:
            (self.snapshot / name).parent.mkdir(exist_ok=True)
            shutil.copy(self.remote / name, self.snapshot / name)
        return str(self.snapshot)

    def hf_hub_download(self, repo_id, name, revision):
        (marker := self.cache / ".no_exist" / "c0ffee" / name).parent.mkdir(exist_ok=True)
        marker.touch()
        raise FileNotFoundError(name)

    def fetched(self):
        return {path.name for path in self.snapshot.iterdir()}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    hub = Hub(tmp_path)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    for name in ("list_repo_files", "snapshot_download", "hf_hub_download", "get_cached_repo_tree"):
        monkeypatch.setattr(huggingface_hub, name, getattr(hub, name))
    return hub


@pytest.fixture
def sharded(hub):
    for name in ("one", "two", "consolidated"):
        save_file({name: np.ones(2, np.float32)}, hub.remote / f"{name}.safetensors")
    index = {"weight_map": {"one": "one.safetensors", "two": "two.safetensors"}}
    (hub.remote / "model.safetensors.index.json").write_text(json.dumps(index))
    for name in ("config.json", "tokenizer.json", "chat_template.jinja", "vocab.json", "pytorch_model.bin"):
        (hub.remote / name).write_text('{"size": 2}')
    return hub


@pytest.mark.filterwarnings("error")
def test_only_what_is_needed_is_fetched_and_only_once(sharded):
    assert read_config("a/b") == {"size": 2}
    assert sharded.fetched() == {"config.json"}
    checkpoint = open_checkpoint("a/b")
    assert (list(checkpoint.tensors), checkpoint.folder, checkpoint.label) == (["one", "two"], sharded.snapshot, "a/b")
    skipped = set(sharded.list_repo_files("a/b")) - sharded.fetched()
    assert skipped == {"consolidated.safetensors", "vocab.json", "pytorch_model.bin"}
    sharded.failure = ConnectionError("no route")
    sharded.calls.clear()
    assert open_checkpoint("a/b").identity == checkpoint.identity
    assert read_config("a/b") == {"size": 2}
    assert sharded.calls == []  # so nothing more of the library was imported


def test_a_cache_with_a_listing_needs_no_request(sharded):
    open_checkpoint("a/b")
    shutil.rmtree(sharded.cache / ".no_exist")  # `hf download` leaves no such marks
    sharded.tree, sharded.calls = sharded.list_repo_files("a/b"), []
    assert list(open_checkpoint("a/b").tensors) == ["one", "two"] and sharded.calls == ["tree"]
    assert list(open_checkpoint("a/b").tensors) == ["one", "two"] and sharded.calls == ["tree"]  # it is asked once


def test_a_new_revision_is_held_against_its_own_listing(sharded):
    open_checkpoint("a/b")
    shutil.rmtree(sharded.cache / ".no_exist")
    sharded.tree, sharded.failure = sharded.list_repo_files("a/b"), ConnectionError("no route")
    open_checkpoint("a/b")
    shutil.copytree(sharded.snapshot, sharded.snapshot.with_name("decade"))
    (sharded.cache / "refs" / "main").write_text("decade")
    sharded.tree.append("generation_config.json")
    with pytest.raises(Error, match=r"lacks generation_config\.json"):
        open_checkpoint("a/b")


@pytest.mark.parametrize("name", ["config.json", "two.safetensors", "chat_template.jinja"])
def test_a_partial_download_is_completed(sharded, name):
    open_checkpoint("a/b")
    (sharded.snapshot / name).unlink()
    open_checkpoint("a/b")
    assert name in sharded.fetched()


@pytest.fixture
def embedder(sharded):
    kinds = {"Transformer": "", "Pooling": "pool", "Normalize": "unit"}
    modules = [{"type": f"sentence_transformers.models.{kind}", "path": path} for kind, path in kinds.items()]
    (sharded.remote / "pool").mkdir()
    for name, content in {
        "config.json": {"architectures": ["BertModel"]},
        "modules.json": modules,
        "pool/config.json": {"pooling_mode": "cls"},
        "sentence_distilbert_config.json": {"max_seq_length": 9},
        "config_sentence_transformers.json": {"truncate_dim": 4},
        "tokenizer_config.json": {},
    }.items():
        (sharded.remote / name).write_text(json.dumps(content))
    return sharded


@pytest.mark.parametrize("listed", [False, True])
@pytest.mark.parametrize(
    "name",
    [
        "modules.json",
        "pool/config.json",
        "sentence_distilbert_config.json",
        "config_sentence_transformers.json",
        "tokenizer_config.json",
    ],
)
def test_a_cache_that_lacks_a_side_file_is_completed_or_refused(embedder, name, listed):
    whole = open_checkpoint("a/b").config
    assert [whole["pooling"][key] for key in ("mode", "max_tokens", "truncate_dim")] == ["cls", 9, 4]
    if listed:
        shutil.rmtree(embedder.cache / ".no_exist")
        embedder.tree = embedder.list_repo_files("a/b")
    embedder.failure = ConnectionError("no route")
    assert open_checkpoint("a/b").config == whole
    (embedder.snapshot / name).unlink()
    for read in [open_checkpoint, read_config][: 1 if name == "tokenizer_config.json" else 2]:
        with pytest.raises(Error, match=f"lacks {name}, .*no route"):
            read("a/b")
    embedder.failure = None
    assert open_checkpoint("a/b").config == whole


@pytest.mark.parametrize(
    ("config", "unknown", "needed"),
    [
        ({"architectures": ["LlamaForCausalLM"]}, "modules.json", False),
        ({"architectures": ["LlamaForCausalLM"]}, "preprocessor_config.json", False),
        ({"architectures": ["LlamaForCausalLM"]}, "generation_config.json", True),
        ({"architectures": ["BertModel"]}, "generation_config.json", False),
        ({"architectures": ["BertForSequenceClassification"]}, "modules.json", True),
        ({"vision_config": {}}, "preprocessor_config.json", True),
        ({}, "modules.json", True),
    ],
)
def test_offline_only_files_that_bear_on_the_model_must_be_known(sharded, config, unknown, needed):
    (sharded.remote / "config.json").write_text(json.dumps(config))
    open_checkpoint("a/b")
    (sharded.cache / ".no_exist" / "c0ffee" / unknown).unlink()
    sharded.failure = ConnectionError("no route")
    if needed:
        with pytest.raises(Error, match=f"lacks {unknown}, .*\n.*give the folder"):
            open_checkpoint("a/b")
    assert open_checkpoint(sharded.snapshot if needed else "a/b").config == config


def test_a_download_that_breaks_off_is_not_used(embedder, monkeypatch):
    open_checkpoint("a/b")
    (embedder.snapshot / "modules.json").unlink()
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *_, **__: embedder.snapshot)
    with pytest.raises(Error, match=r"modules\.json did not arrive"):
        open_checkpoint("a/b")


def test_failures_name_the_cause(hub):
    (hub.remote / "pytorch_model.bin").touch()
    with pytest.raises(Error, match="is a pickle"):
        open_checkpoint("a/b")
    hub.failure = OSError("gated")
    hub.failure.response = SimpleNamespace(status_code=401)
    with pytest.raises(Error, match=r"refuses it \(401\)\n.*HF_TOKEN"):
        open_checkpoint("a/b")


@pytest.mark.parametrize("path", ["./a/b", "a/model.gguf", "model.safetensors", "a/b/c", "a b"])
def test_a_missing_path_is_not_taken_for_an_id(hub, path):
    with pytest.raises(Error, match="there is no file or folder"):
        open_checkpoint(path)
