"""The bundled models, against transformers."""

import encoder_goldens
import numpy as np
import pytest
import torch
from goldens import CONTEXT, EVERYTHING, FOLDER, GGUF_CONFIGS, GGUFS, GOLDENS, expected, golden_config
from modules import check_gradients
from safetensors.torch import load_file
from tiny_whisper import WHISPER, chirps
from tokenizers import Tokenizer

import lanec.nn

pytestmark = pytest.mark.filterwarnings("error::lanec.Notice")
SOME = GOLDENS if EVERYTHING else ["llama_head_only", "gemma3", "gpt2", "gpt_oss", "jamba", "phi3_long"]


def tokens_of(case):
    tokens = expected(case)[0]
    return torch.tensor(np.stack([tokens, tokens[::-1]])).long()


@pytest.mark.parametrize("case", SOME)
def test_logits_names_and_gradients(case):
    module, stored = (
        lanec.nn.Module(weights=FOLDER / case, context=CONTEXT),
        load_file(FOLDER / case / "model.safetensors"),
    )
    logits = module(tokens_of(case))
    np.testing.assert_allclose(logits[0].detach(), expected(case)[1], rtol=0, atol=1e-4)
    state = module.state_dict()
    assert state.keys() == stored.keys()
    assert all(torch.equal(x, stored[name].to(x.dtype)) for name, x in state.items())
    logits.square().mean().backward()
    assert [name for name, x in module.named_parameters() if x.requires_grad != (x.grad is not None)] == []
    check_gradients(module, tokens_of(case)[:1, :12])


@pytest.mark.parametrize("case", GGUFS if EVERYTHING else ["llama"])
def test_a_gguf_file(case):
    module = lanec.nn.Module(weights=FOLDER / f"{case}.gguf", config=GGUF_CONFIGS.get(case), context=CONTEXT)
    np.testing.assert_allclose(module(tokens_of(case))[0].detach(), expected(case)[1], rtol=0, atol=1e-4)


@pytest.mark.parametrize("case", SOME if EVERYTHING else ["llama", "mamba2", "granitemoe"])
def test_without_weights_the_loss_starts_at_that_of_a_guess_and_a_lane_takes_the_weights(case):
    torch.manual_seed(0)
    module, tokens = lanec.nn.Module(config=golden_config(case), context=CONTEXT), tokens_of(case)
    logits = module(tokens)
    loss = torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), tokens[:, 1:].flatten())
    assert abs(loss.item() - np.log(logits.shape[-1])) < 0.5
    lane = lanec.compile(weights=module.state_dict(), config=golden_config(case), context=CONTEXT, target="numpy")
    sequence = lane.sequence()
    sequence.expect(tokens.shape[1])
    np.testing.assert_allclose(sequence.prefill(tokens[0, :5].tolist()), logits[0, 4].detach(), rtol=0, atol=1e-4)


@pytest.mark.parametrize("case", ["llama", "granitemoe"])
def test_gradients_match_those_of_transformers(case):
    transformers = pytest.importorskip("transformers", reason="no `verify` extra")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(FOLDER / case, dtype=torch.float32)
    ours, tokens = lanec.nn.Module(weights=theirs.state_dict(), config=golden_config(case)), tokens_of(case)
    for logits in (ours(tokens), theirs(tokens, use_cache=False).logits):
        torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), tokens[:, 1:].flatten()).backward()
    gradients = {name: x.grad for name, x in ours.named_parameters()}
    assert gradients.keys() == dict(theirs.named_parameters()).keys()
    for name, x in theirs.named_parameters():
        torch.testing.assert_close(gradients[name], x.grad, rtol=0, atol=1e-4 * x.grad.abs().max().item(), msg=name)
    ours.load_state_dict(theirs.state_dict())


def test_llama_saves_no_more_than_transformers_does():
    transformers = pytest.importorskip("transformers", reason="no `verify` extra")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(FOLDER / "llama", dtype=torch.float32).train()

    def saved_bytes(run):
        storages = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: storages.append(x.untyped_storage()) or x, id):
            run(tokens_of("llama"))
        return sum({x.data_ptr(): x.nbytes() for x in storages}.values())

    assert saved_bytes(lanec.nn.Module(weights=FOLDER / "llama")) <= saved_bytes(lambda x: theirs(x, use_cache=False))


def test_an_encoder():
    folder, texts = encoder_goldens.FOLDER / "bert", encoder_goldens.expected("bert")["texts"].tolist()
    module, tokenizer = lanec.nn.Module(weights=folder), Tokenizer.from_file(str(folder / "tokenizer.json"))
    for text, hidden in zip(texts, encoder_goldens.hidden_states(), strict=True):
        tokens = torch.tensor([tokenizer.encode(text).ids])
        encoder_goldens.assert_close(module(tokens)[0].detach(), hidden)
    check_gradients(module, tokens, step="embed")


def test_a_decoder_trains_its_encoder():
    from lanec.lanes.tasks.framing import WindowReader
    from lanec.lanes.tasks.whisper.settings import framing_of
    from lanec.weights.checkpoint import read_config

    module = lanec.nn.Module(weights=WHISPER)
    hops, frames = (
        torch.tensor(x)[None] for x in WindowReader([chirps(1.5, 0)], framing_of(read_config(WHISPER))).window(0)
    )
    with np.load(WHISPER / "expected.npz") as golden:
        heard = hops, frames, module(hops, step="level")
        logits = module(torch.tensor(golden["tokens"])[None], before={"encode": heard})
        np.testing.assert_allclose(logits[0].detach(), golden["logits"], rtol=0, atol=2e-4)
    logits.square().mean().backward()
    assert module.model.encoder.conv1.weight.grad.abs().max() > 0
