"""Naming a model on the Hub, and fetching it with the real client from a mock."""

import json

import pytest
from mock_hub import commit_of, mock_hub

from lanec.base.errors import Error
from lanec.lanes.loading import load_model
from lanec.weights.checkpoint import open_checkpoint, read_config
from lanec.weights.references import Reference, parse_reference, pick_gguf

SITE = "https://huggingface.co"


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("a/b:Q4_K_M", {"quant": "Q4_K_M"}),
        ("a/b@v1.0", {"revision": "v1.0"}),
        ("a/b@refs/pr/3:UD-IQ1_S", {"revision": "refs/pr/3", "quant": "UD-IQ1_S"}),
        ("a/b:q8_0@dev", {"revision": "dev", "quant": "q8_0"}),
        ("a/b/x/m.gguf@dev", {"revision": "dev", "file": "x/m.gguf"}),
        ("hf://a/b@dev/x/m.gguf", {"revision": "dev", "file": "x/m.gguf"}),
        (f" {SITE}/a/b/#usage\n", {}),
        ("hf.co/a/b:Q4_K_M", {"quant": "Q4_K_M"}),
        ("http://www.HuggingFace.co/a/b?library=transformers", {}),
        (f"{SITE}/a/b?show_file_info=x%2Fm.gguf", {"file": "x/m.gguf"}),
        (f"{SITE}/a/b/tree/main", {}),
        (f"{SITE}/a/b/tree/refs%2Fpr%2F3/Q8_0/", {"revision": "refs/pr/3", "folder": "Q8_0"}),
        (f"{SITE}/a/b/blob/refs/pr/3/m%2B1.gguf", {"revision": "refs/pr/3", "file": "m+1.gguf"}),
        ("https://hf.co/a/b/resolve/dev/x/m.gguf?download=true", {"revision": "dev", "file": "x/m.gguf"}),
        (f"{SITE}/a/b/blob/main/config.json", {}),
        (f"{SITE}/a/b/blob/main/model-00002-of-00004.safetensors", {}),
        (f"{SITE}/a/b/blob/main/other.safetensors", {"file": "other.safetensors"}),
        (f"{SITE}/a/b/commit/c0ffee", {"revision": "c0ffee"}),
    ],
)
def test_the_forms(text, parts):
    assert parse_reference(text) == Reference("a/b", **parts)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"{SITE}/datasets/a/b", "not the address of a model"),
        (f"{SITE}/a/b/discussions/3", "not the address of a model"),
        (f"{SITE}/a/b/blob/main/../../m.gguf", "not the address of a model"),
        (f"{SITE}/a/b/tree/%2E%2E", "not the address of a model"),
        ("https://huggingface.co.example/a/b", "not on huggingface.co"),
        ("a/b/m.gguf:Q8_0", "picks its weights twice"),
    ],
)
def test_what_names_no_model(text, message):
    with pytest.raises(Error, match=message):
        parse_reference(text)


LISTING = """m-Q4_K.gguf m-Q4_K_M.gguf m-UD-Q4_K_M.gguf m-UD-IQ1_S.gguf m.q4_0.gguf m-Q4_0_4_4.gguf m-BF16.gguf
m-f16.gguf mmproj-F32.gguf m-mmproj-f16.gguf Q6_K/m-00002-of-00002.gguf Q6_K/m-00001-of-00002.gguf m-q5_0.gguf
m-q5_0-00001-of-00002.gguf m-q5_0-00002-of-00002.gguf big-Q2_K.gguf small-Q2_K.gguf"""


@pytest.mark.parametrize(
    ("quant", "expected"),
    [
        ("q4_k", "m-Q4_K.gguf"),
        ("Q4_K_M", "m-Q4_K_M.gguf"),
        ("UD-Q4_K_M", "m-UD-Q4_K_M.gguf"),
        ("IQ1_S", "m-UD-IQ1_S.gguf"),
        ("Q4_0", "m.q4_0.gguf"),
        ("F16", "m-f16.gguf"),
        ("Q6_K", "Q6_K/m-00001-of-00002.gguf"),
        ("Q5_0", "m-q5_0.gguf"),
    ],
)
def test_a_type_picks_one_file(quant, expected):
    assert pick_gguf(LISTING.split(), Reference("a/b", quant=quant)) == expected


@pytest.mark.parametrize(
    ("quant", "message"),
    [
        ("Q2_K", "several sets of weights: big-Q2_K.gguf, small-Q2_K.gguf"),
        ("F32", "no GGUF of the type F32; it has Q6_K, Q2_K, BF16"),
        ("Q4KM", "did you mean `Q4_K_M`"),
        (None, "or a/b:Q4_K_M"),
    ],
)
def test_a_type_that_picks_no_one_file(quant, message):
    with pytest.raises(Error, match=message):
        pick_gguf(LISTING.split(), Reference("a/b", quant=quant))


@pytest.fixture
def hub(tmp_path, monkeypatch, fixtures):
    with mock_hub(tmp_path, monkeypatch) as hub:
        whole = {name: (fixtures / name).read_bytes() for name in ("llama-f32.gguf", "llama-q8_0.gguf")}
        parts = {f"F16/{path.name}": path.read_bytes() for path in fixtures.glob("llama-split-*")}
        hub.revisions["main"] = whole | parts
        hub.revisions["refs/pr/1"] = {"gpt2-q8_0.gguf": (fixtures / "gpt2-q8_0.gguf").read_bytes()}
        hub.revisions["plain"] = {path.name: path.read_bytes() for path in (fixtures / "llama").iterdir()}
        yield hub


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "model_type", "files"),
    [
        ("a/b:Q8_0", "llama", 1),
        ("a/b:f16", "llama", 3),
        (f"{SITE}/a/b/tree/main/F16", "llama", 3),
        (f"{SITE}/a/b/resolve/main/F16/llama-split-00002-of-00003.gguf?download=true", "llama", 3),
        ("a/b:Q8_0@refs/pr/1", "gpt2", 1),
        (f"a/b@{commit_of('refs/pr/1')}", "gpt2", 1),
        ("a/b@plain", "llama", 5),
        (f"{SITE}/a/b/blob/plain/model.safetensors", "llama", 5),
    ],
)
def test_a_model_is_fetched_once(hub, text, model_type, files):
    config = read_config(text)
    assert config["model_type"] == model_type and set(hub.downloaded) <= {"config.json"}
    model = load_model(weights=text, target="numpy")
    assert model.sources and model.checkpoint.config == config and len(hub.downloaded) == files
    hub.requests.clear()
    assert open_checkpoint(text).identity == model.checkpoint.identity and read_config(text) == config
    assert hub.requests == []


@pytest.mark.slow
def test_a_cached_file_does_not_stand_for_another(hub):
    assert open_checkpoint("a/b:Q8_0").config["model_type"] == "llama"
    assert open_checkpoint("a/b:Q8_0@refs/pr/1").config["model_type"] == "gpt2"
    assert {x.format for x in open_checkpoint("a/b:F32").tensors.values()} == {"f32"}
    del hub.revisions["main"]["F16/llama-split-00003-of-00003.gguf"]
    for text, message in {
        "a/b": r"name one, as in a/b/.* or a/b:",
        "a/b/llama-Q8_0.gguf": r"did you mean `llama-q8_0\.gguf`",
        "a/b:F16": r"has no file F16/llama-split-00003",
        "a/b@nowhere": "has no revision `nowhere`",
        "a/b@plain:Q8_0": "has no GGUF file",
    }.items():
        with pytest.raises(Error, match=message):
            open_checkpoint(text)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "unheard_of"}, "no bundled program has the model type `unheard_of`"),
        ({"architectures": ["LlamaForPoetry"]}, "LlamaForPoetry"),
        ({"hidden_act": "unheard_of"}, "unheard_of"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "quantization_config"),
    ],
)
def test_a_config_is_refused_before_the_weights_come(hub, change, message):
    files = hub.revisions["plain"]
    files["config.json"] = json.dumps(json.loads(files["config.json"]) | change).encode()
    with pytest.raises(Error, match=message):
        load_model(weights="a/b@plain", target="numpy")
    assert hub.downloaded == ["config.json"]


@pytest.mark.slow
@pytest.mark.parametrize("ranges", [True, False])
def test_a_gguf_is_refused_by_its_header(hub, ranges):
    hub.ranges, files = ranges, hub.revisions["main"]
    files["llama-q8_0.gguf"] = files["llama-q8_0.gguf"].replace(b"llama", b"guana")
    with pytest.raises(Error, match="no bundled program has the model type `guana`"):
        load_model(weights="a/b:Q8_0", target="numpy")
    assert hub.downloaded == ([] if ranges else ["llama-q8_0.gguf"])
