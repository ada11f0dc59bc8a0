"""torch's tools, and PEFT, take a module as they take any model."""

import copy
import pickle
from collections import Counter

import pytest
import torch
from goldens import EVERYTHING, FOLDER, golden_config
from modules import module_of
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing

import lanec.nn

TOKENS = torch.randint(60, (2, 11), generator=torch.Generator().manual_seed(0))
KINDS = ["llama", "granitemoe", "bamba", "gpt_oss"] if EVERYTHING else ["granitemoehybrid"]


def golden(case):
    return lanec.nn.Module(weights=FOLDER / case)


def gradients(module):
    module.zero_grad()
    module(TOKENS).float().square().mean().backward()
    return [x.grad for x in module.parameters()]


@pytest.mark.parametrize("case", KINDS)
def test_copies(case):
    module = golden(case)
    for other in (copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        assert torch.equal(other(TOKENS), module(TOKENS))
        assert len(list(other.parameters())) == len(list(module.parameters()))
        other.reset_parameters()
        assert not torch.equal(other(TOKENS), module(TOKENS))


@pytest.mark.parametrize("case", KINDS)
def test_other_float_types(case):
    module = golden(case)
    exact = module(TOKENS).detach()
    with torch.autocast("cpu", torch.bfloat16):
        mixed = module(TOKENS)
    mixed.float().square().mean().backward()
    assert all(x.grad.dtype == torch.float32 and x.grad.isfinite().all() for x in module.parameters())
    torch.testing.assert_close(module.double()(TOKENS), exact.double(), rtol=0, atol=1e-4)
    for logits in (mixed, module.bfloat16()(TOKENS)):
        assert logits.dtype == torch.bfloat16
        assert (logits - exact).abs().median() < 0.03 * exact.std()
    assert all(x.dtype == torch.bfloat16 for x in gradients(module))


def test_rotary_angles_keep_32_bits_in_a_narrow_module():
    module = module_of(
        "tensor w[1, 2]\nstep decode(token, pos) { return rope(w, pos, f32([1])) }", {"w": torch.ones(1, 2)}
    )
    tokens = torch.zeros(1, 1000, dtype=torch.long)
    torch.testing.assert_close(module(tokens), module.bfloat16()(tokens).float(), rtol=0, atol=0.02)


@pytest.mark.parametrize("case", KINDS)
def test_the_meta_device(case):
    config = golden_config(case) | {"tie_word_embeddings": True}
    with torch.device("meta"):
        module = lanec.nn.Module(config=config)
    logits = module(TOKENS.to("meta"))
    logits.sum().backward()
    assert logits.is_meta and logits.shape == (*TOKENS.shape, config["vocab_size"])
    module.to_empty(device="cpu")
    torch.manual_seed(0)
    module.reset_parameters()
    torch.manual_seed(0)
    assert torch.equal(module(TOKENS), lanec.nn.Module(config=config)(TOKENS))
    assert module.lm_head.weight is module.model.embed_tokens.weight


@pytest.mark.parametrize("case", [*KINDS, "qwen3_next", "deepseek_v32"] if EVERYTHING else ["granitemoe"])
def test_torch_compile_takes_the_whole_graph(case):
    module = lanec.nn.Module(config=golden_config(case) | ({} if EVERYTHING else {"num_hidden_layers": 1}))
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager" if EVERYTHING else "eager")
    torch.testing.assert_close(gradients(compiled), gradients(module))
    torch.compiler.reset()


@pytest.mark.parametrize("case", ["mamba2", "gpt2"])
def test_each_layer_is_called_once_and_can_be_checkpointed(case):
    module, calls = golden(case), Counter()
    layers = next(x for x in module.modules() if isinstance(x, torch.nn.ModuleList))
    plain = gradients(module)
    for layer in layers:
        layer.register_forward_pre_hook(lambda layer, args: calls.update([(layer, args[0].shape)]))
    module(TOKENS)
    assert calls == {(layer, (*TOKENS.shape, 32)): 1 for layer in layers}
    apply_activation_checkpointing(module, check_fn=lambda x: x in list(layers))
    torch.testing.assert_close(gradients(module), plain)
    assert set(calls.values()) == {3}


def test_a_hook_replaces_a_layers_result():
    module = golden("llama")
    module.model.layers[1].register_forward_hook(lambda layer, args, result: args[0])
    with pytest.warns(lanec.Notice, match="never reads"):
        shallow = lanec.nn.Module(
            "use 'llama.step'\n", module.state_dict(), golden_config("llama") | {"num_hidden_layers": 1}
        )
    assert torch.equal(module(TOKENS), shallow(TOKENS))


@pytest.mark.parametrize("case", ["llama_untied_biases", "qwen3_next"])
def test_lora_trains_every_adapter_and_merges(case):
    peft = pytest.importorskip("peft", reason="PEFT is not installed")
    module = golden(case)
    before = module(TOKENS).detach()
    targets = [name for name, x in module.named_modules() if isinstance(x, torch.nn.Linear | torch.nn.Embedding)]
    with pytest.raises(lanec.Error, match="leave `task_type` out"):
        peft.get_peft_model(golden(case), peft.LoraConfig(target_modules=["q_proj"], task_type="CAUSAL_LM"))
    assert len(targets) == sum(
        name.endswith("weight") and x.dim() == 2 and "experts." not in name for name, x in module.state_dict().items()
    )
    model = peft.get_peft_model(module, peft.LoraConfig(r=2, target_modules=targets))
    trained = [x for x in model.parameters() if x.requires_grad]
    optimizer, losses = torch.optim.Adam(trained, 1e-2), []
    for _ in range(3):
        optimizer.zero_grad()
        losses.append(torch.nn.functional.cross_entropy(model(TOKENS).mT, TOKENS))
        losses[-1].backward()
        optimizer.step()
    assert len(trained) == 2 * len(targets) and all(x.grad.abs().max() > 0 for x in trained)
    after = model(TOKENS).detach()
    assert losses[-1] < losses[0] and (after - before).abs().max() > 0.1
    torch.testing.assert_close(model.merge_and_unload()(TOKENS), after, rtol=0, atol=1e-4)
