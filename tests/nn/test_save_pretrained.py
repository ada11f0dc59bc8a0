import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
from goldens import EVERYTHING, FOLDER, GGUFS, GOLDENS, golden_config
from safetensors.numpy import load_file, save_file

import lanec
from lanec.weights.checkpoint import open_checkpoint

torch = pytest.importorskip("torch")
from lanec.nn import Module  # noqa: E402

FIXTURES = Path(__file__).parents[1] / "weights" / "fixtures"
TOKENS = [1, 5, 7, 3]
CHAT = [{"role": "user", "content": "Why is the sea blue?"}]


def trained(*arguments, **options):
    module = Module(*arguments, **options)
    with torch.no_grad():
        for weight in module.parameters():
            weight.add_(0.02 * torch.randn(weight.shape, generator=torch.Generator().manual_seed(0)))
    return module


def check_saved(module, folder):
    lane = lanec.compile(weights=folder, target="numpy", cache="f32")
    wanted = module(torch.tensor([TOKENS]))[0].detach()
    np.testing.assert_allclose(lane.sequence().prefill(TOKENS, all_logits=True), wanted, atol=1e-4, rtol=1e-5)
    return lane


def files_in(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("fresh", [False, True])
@pytest.mark.parametrize("case", [x for x in GOLDENS if x != "qwen"] if EVERYTHING else ["mixtral"])
def test_transformers_loads_a_bundled_type(case, fresh, tmp_path):
    transformers = pytest.importorskip("transformers")
    if fresh and case.startswith(("qwen4_exp", "qwen4_moe")):
        pytest.skip("the constants of its n-grams' hashes come only from a checkpoint")
    module = trained(config=golden_config(case)) if fresh else trained(weights=FOLDER / case)
    module.save_pretrained(tmp_path)
    check_saved(module, tmp_path)
    is_wrapped = "text_config" in golden_config(case)
    kind = transformers.AutoModelForImageTextToText if is_wrapped else transformers.AutoModelForCausalLM
    theirs = kind.from_pretrained(tmp_path, attn_implementation="eager")
    with torch.no_grad():
        torch.testing.assert_close(
            theirs(tokens := torch.tensor([TOKENS])).logits, module(tokens), atol=2e-4, rtol=1e-4
        )


@pytest.mark.parametrize("case", [x for x in GGUFS if x != "qwen4_exp"] if EVERYTHING else ["falcon"])
def test_a_module_from_a_gguf(case, tmp_path):
    (module := trained(weights=FOLDER / f"{case}.gguf")).save_pretrained(tmp_path)
    config = check_saved(module, tmp_path).config
    assert "layout" not in config or "model_type" not in config  # or transformers would misread the weights


@pytest.mark.parametrize("source", ["llama", "llama-f32.gguf"])
def test_the_tokenizer_comes_along(source, tmp_path):
    pickle.loads(pickle.dumps(Module(weights=FIXTURES / source))).save_pretrained(tmp_path)
    saved, original = (lanec.compile(weights=x, target="numpy").tokenizer for x in (tmp_path, FIXTURES / source))
    assert saved.chat(CHAT) == original.chat(CHAT) and saved.end_tokens == original.end_tokens


def test_a_given_tokenizer_replaces_the_old_one(tmp_path):
    from tokenizers import Tokenizer, models

    folder = shutil.copytree(FIXTURES / "llama", tmp_path / "model")
    (folder / "added_tokens.json").write_text('{"ab": 2}')
    module = Module(weights=folder)
    module.save_pretrained(folder, Tokenizer(models.BPE({"a": 0, "b": 1}, [])), "{{ messages[0].content }}b")
    assert lanec.compile(weights=folder, target="numpy").tokenizer.chat([{"role": "user", "content": "a"}]) == [0, 1]
    module.save_pretrained(folder, FIXTURES / "gpt2")
    assert (folder / "tokenizer.json").read_bytes() == (FIXTURES / "gpt2/tokenizer.json").read_bytes()
    with pytest.raises(lanec.Error, match="`tokenizer` is"):
        module.save_pretrained(folder, "no/such")


def test_the_program_goes_along_as_it_was_trained(tmp_path, monkeypatch):
    files = {
        "work/main.txt": f'use "../common/a.step"\nuse "{tmp_path}/nn.step"\nuse "sub/c.step"\ntensor embed[8, 4]\n'
        "step decode(token, pos) { return embed @ linear('x', embed[token] * A * B * C, 4) }",
        "common/a.step": 'use "nn.step"\nuse "b.step"\nA = 2',
        "common/b.step": "B = 3",
        "nn.step": "B = 5",
        "work/sub/c.step": "C = config.c",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path / "work")
    modules = [trained(program, config={"c": np.float32(0.5)}) for program in ("main.txt", files["work/main.txt"])]
    for name in files:
        (tmp_path / name).unlink()
    for number, module in enumerate(modules):
        module.save_pretrained(folder := tmp_path / str(number))
        check_saved(module, folder)
        Module(weights=folder).save_pretrained(again := tmp_path / "again" / str(number))
        assert files_in(again) == files_in(folder) and str(tmp_path).encode() not in b"".join(files_in(folder).values())


def sharded_copy(folder, **more):
    """The tied fixture in two shards that are links, as in Hugging Face's cache, with a stored head."""
    shutil.copytree(FIXTURES / "yarn", folder)
    weights = {name: x.values() for name, x in open_checkpoint(folder).tensors.items()} | more
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"]
    places = {name: f"part-{number % 2}.safetensors" for number, name in enumerate(weights)}
    (folder / "model.safetensors").unlink()
    for file in set(places.values()):
        save_file({name: weights[name] for name in weights if places[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    (folder / "config.json").rename(folder.parent / "blob")
    (folder / "config.json").symlink_to(folder.parent / "blob")
    return folder


def test_saving_over_the_source_loses_nothing(tmp_path):
    folder = sharded_copy(tmp_path / "model", **{"v_head.summary.weight": np.arange(3, dtype="f4")})
    blob = (tmp_path / "blob").read_bytes()
    with pytest.warns(lanec.Notice, match="never reads"):
        module = trained(weights=folder)
    for _ in range(2):
        module.save_pretrained(folder)
    with pytest.warns(lanec.Notice, match="never reads"):
        assert check_saved(module, folder).config["dtype"] == "float32"
    saved = load_file(folder / "model.safetensors")
    assert "lm_head.weight" not in saved and saved["v_head.summary.weight"].tolist() == [0, 1, 2]
    assert [path.name for path in folder.glob("*.safetensors*")] == ["model.safetensors"]
    assert (tmp_path / "blob").read_bytes() == blob
    with pytest.warns(lanec.Notice, match="never reads"):
        cut = Module(weights=folder, config={"num_hidden_layers": 1})
    with pytest.raises(lanec.Error, match=r"saving there would lose them: model\.layers\.1"):
        cut.save_pretrained(folder)


@pytest.mark.filterwarnings("ignore:.*never reads")
@pytest.mark.parametrize("fate", ["removed", "overwritten"])
def test_unused_tensors_are_saved_whatever_became_of_the_source(tmp_path, fate):
    folder = sharded_copy(tmp_path / "model", **{"v_head.summary.weight": np.arange(3, dtype="f2")})
    module = Module(weights=folder)
    shutil.rmtree(folder)
    if fate == "overwritten":
        sharded_copy(folder, **{"v_head.summary.weight": np.ones(3, "f2")})
    module.save_pretrained(tmp_path / "saved")
    saved = load_file(tmp_path / "saved/model.safetensors")["v_head.summary.weight"]
    assert saved.tolist() == [0, 1, 2] and saved.dtype == "f2"


def test_a_failure_midway_changes_nothing(tmp_path, monkeypatch):
    def full_disk(tensors, path, metadata):
        path.write_bytes(b"half")
        raise OSError(28, "No space left on device")

    before = files_in(folder := sharded_copy(tmp_path / "model"))
    monkeypatch.setattr("lanec.nn.saving.save_file", full_disk)
    with pytest.raises(lanec.Error, match="No space left"):
        trained(weights=folder).save_pretrained(folder)
    assert files_in(folder) == before


def test_peft_must_be_merged(tmp_path):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    wrapped = peft.get_peft_model(module := Module(weights=FIXTURES / "llama"), config)
    with pytest.raises(lanec.Error, match="merge_and_unload"):
        module.save_pretrained(tmp_path)
    wanted = wrapped(tokens := torch.tensor([TOKENS]))
    wrapped.merge_and_unload().save_pretrained(tmp_path)
    torch.testing.assert_close(Module(weights=tmp_path)(tokens), wanted, atol=1e-4, rtol=0)


def test_a_sharded_module_is_gathered(tmp_path, monkeypatch):
    from torch.distributed.fsdp import fully_shard

    (module := trained(weights=FIXTURES / "yarn")).save_pretrained(tmp_path / "whole")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        fully_shard(module).save_pretrained(tmp_path / "sharded")
    finally:
        torch.distributed.destroy_process_group()
    assert files_in(tmp_path / "sharded") == files_in(tmp_path / "whole")
