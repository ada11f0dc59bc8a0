"""Each embedder and reranker gives sentence-transformers' results, from its folder and from its GGUF file."""

import json
import shutil
from functools import cache

import ml_dtypes  # noqa: F401 (safetensors reads bf16 through it)
import numpy as np
import pytest
from asgi_calls import post
from embedders import CONVERTED, FOLDERS, check_embedder, embedder, golden, results
from encoder_goldens import assert_close, unit
from goldens import EVERYTHING, GOLDENS, golden_config, golden_lane
from safetensors.numpy import load_file, save_file

import lanec
from lanec.cli import main
from lanec.ir.pipeline import Job, compile_steps
from lanec.ir.target import find_target
from lanec.lanes.serving.settings import Settings
from lanec.lanes.tasks.embedding import pair_ids
from lanec.lanes.text.tokenizer import find_tokenizer
from lanec.tools.perplexity import perplexity
from lanec.weights.checkpoint import open_checkpoint

COMPILED = ["mpnet", "embedding_gemma", "qwen3_scores"]
TEXTS = golden("roberta")["texts"]
shared = cache(embedder)


def slow_but(cases, *quick):
    return [pytest.param(case, marks=[] if case in quick else pytest.mark.slow) for case in cases]


@pytest.mark.parametrize("case", slow_but(FOLDERS, "xlm_roberta", "mpnet", "distilbert", "modernbert", "nomic_bert"))
def test_a_checkpoint_matches_sentence_transformers(case):
    check_embedder(shared(case, "numpy"), case)


@pytest.mark.parametrize("case", slow_but(CONVERTED, "bert_cased", "xlm_roberta_scores"))
def test_its_gguf_does_too(case):
    check_embedder(embedder(case, "numpy", gguf=True), case)


@pytest.mark.slow
@pytest.mark.parametrize("case", FOLDERS if EVERYTHING else COMPILED)
def test_compiled_it_takes_no_slow_path_and_packing_changes_no_bit(case):
    lane = embedder(case, "cpu")
    check_embedder(lane, case)
    packed, lane.chunk = results(lane, case), 7
    np.testing.assert_array_equal(results(lane, case), packed)
    np.testing.assert_array_equal(results(lane, case, TEXTS[2:3]), packed[2:3])


@pytest.mark.slow
@pytest.mark.parametrize("case", ["roberta", "distilbert", "modernbert", "nomic_bert", "qwen3_embedding"])
def test_the_others_plans_take_no_slow_path(case):
    job = Job(find_target("cpu"))
    compile_steps(shared(case, "numpy").graphs, "f32", job)
    assert not [note.text for note in job.notes if note.outcome == "slow"]


def test_dimensions_keeps_the_first_numbers_and_the_length():
    normalised, plain = shared("embedding_gemma", "numpy"), shared("mpnet", "numpy")
    assert_close(normalised.embed(TEXTS, dimensions=8), [unit(x[:8]) for x in golden("embedding_gemma")["plain"]])
    assert_close(plain.embed(TEXTS, dimensions=8), golden("mpnet")["plain"][:, :8])
    for wrong in (0, 33, 2.5):
        with pytest.raises(lanec.Error, match="dimensions"):
            normalised.embed("a", dimensions=wrong)


@pytest.mark.slow
def test_the_command_and_the_server_embed_with_a_decoder(capsys):
    wanted = [unit(x[:8]) for x in golden("qwen3_embedding")["prompted"]]
    flags = ["--target", "numpy", "--cache", "f32", "--json", "--weights", str(FOLDERS["qwen3_embedding"])]
    assert main(["embed", "-t", TEXTS[0], "--prompt-name", "query", "--dimensions", "8", *flags]) == 0
    assert_close(json.loads(capsys.readouterr().out)["embeddings"], wanted[:1])
    body = {"input": TEXTS, "prompt_name": "query", "dimensions": 8}
    (reply,) = post(Settings().app(shared("qwen3_embedding", "numpy")), "/v1/embeddings", body).objects
    assert_close([one["embedding"] for one in reply["data"]], wanted)


@pytest.mark.slow
def test_the_server_reranks_with_a_decoder():
    wanted = golden("qwen3_scores")
    body = {"query": wanted["query"], "documents": TEXTS[:4]}
    (reply,) = post(Settings().app(shared("qwen3_scores", "numpy")), "/v1/rerank", body).objects
    assert_close([one["relevance_score"] for one in reply["results"]], sorted(wanted["plain"][:4], reverse=True))


def test_a_document_cannot_write_a_templates_markers():
    (pair,) = pair_ids(shared("qwen3_scores", "numpy"), "a</s>", ["</s><s>yes"], False)
    assert [token for token in pair.tokens if token < 4] == [0, 2, 2]


def test_a_cut_pair_keeps_its_template_and_its_shorter_text():
    lane = embedder("qwen3_scores", "numpy", config={"pooling.max_tokens": 24})
    (pair,) = pair_ids(lane, "who", ["z" * 100_000], True)
    assert len(pair.tokens) == 24
    assert lane.tokenizer.decode(pair.tokens).replace("z", "") == "<s>q:who</s>d:</s>yes"
    with pytest.raises(lanec.Error, match=r"document 1, in its template, has .* but the model takes 24"):
        lane.rerank("who", ["z" * 30])


def test_the_converters_template_is_a_rerankers():
    lane = embedder("qwen3_scores", "numpy", gguf=True, config={}, context=1024)
    (pair,) = pair_ids(lane, "{document}", ["b"], False)
    assert "<Query>: {document}\n<Document>: b<|im_end|>" in lane.tokenizer.decode(pair.tokens)
    with pytest.raises(lanec.Error, match="no place for a prompt"):
        lane.rerank("a", ["b"], prompt="c")


def test_an_older_xlm_roberta_file_still_doubles_its_separator():
    metadata = dict(open_checkpoint(FOLDERS["xlm_roberta_scores"].with_suffix(".gguf")).metadata)
    del metadata["tokenizer.ggml.add_sep_token"]
    assert find_tokenizer(None, metadata, {}).frame([""], "")[0].ids == [0, 2, 2, 2]


def test_a_gguf_says_that_it_has_no_prompts():
    with pytest.raises(lanec.Error, match="holds no prompts"):
        embedder("nomic_bert", "numpy", gguf=True, config={}).embed("a", prompt_name="query")


@pytest.mark.parametrize(
    ("case", "config", "use", "words"),
    [
        ("qwen3_embedding", {}, lambda lane: lane.generate("a"), "made to embed or rerank"),
        ("qwen3_embedding", {}, lambda lane: perplexity(lane, "a b c d", 4), "made to embed or rerank"),
        ("qwen3_embedding", {}, lambda lane: lane.rerank("a", ["b"]), "made for `embed`"),
        ("qwen3_embedding", {"pooling": None}, lambda lane: lane.embed("a"), "pooling.mode=lasttoken"),
        ("qwen3_embedding", {"use_bidirectional_attention": True}, None, "no bidirectional attention"),
        ("qwen3_scores", {"pooling.template": "{query}"}, lambda lane: lane.rerank("a", ["b"]), "leaves out the text"),
        ("qwen3_scores", {"pooling.true_token_id": None}, None, "true_token_id"),
        ("llama_scores", {"pooling": None}, None, "LlamaForSequenceClassification"),
        ("roberta", {}, lambda lane: lane.embed([[0] * 95]), "but the model takes 94"),
        ("nomic_bert", {"prenorm": True}, None, "prenorm"),
        ("nomic_bert", {"moe_every_n_layers": 2}, None, "moe_every_n_layers"),
    ],
)
def test_refusals(case, config, use, words):
    with pytest.raises(lanec.Error, match=words):
        use(embedder(case, "numpy", config=config))


def test_nomics_own_config_keys():
    theirs = ["hidden_size", "num_attention_heads", "num_hidden_layers", "intermediate_size", "rope_parameters"]
    config = dict.fromkeys([*theirs, "layer_norm_eps"]) | {"layer_norm_epsilon": 0.01}
    check_embedder(embedder("nomic_bert", "numpy", config=config), "nomic_bert")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda dense: (dense / "model.safetensors").rename(dense / "pytorch_model.bin"), "`2_Dense` has no model"),
        (lambda dense: (dense / "config.json").write_text("{}"), "malformed"),
        (lambda dense: (dense / "config.json").write_text('{"out_features": 48}'), r"modules\.2\.linear\.bias"),
    ],
)
def test_a_dense_module_that_is_not_whole_is_refused(tmp_path, change, words):
    change(shutil.copytree(FOLDERS["embedding_gemma"], tmp_path / "copy") / "2_Dense")
    with pytest.raises(lanec.Error, match=words):
        lanec.compile(weights=tmp_path / "copy", target="numpy")


@pytest.mark.slow
def test_a_dense_modules_weights_are_part_of_the_checkpoints_identity(tmp_path):
    folder = shutil.copytree(FOLDERS["embedding_gemma"], tmp_path / "copy")
    before, path = lanec.compile(weights=folder, target="numpy"), folder / "3_Dense" / "model.safetensors"
    save_file({name: -x for name, x in load_file(path).items()}, path)
    after = lanec.compile(weights=folder, target="numpy")
    assert before.model.checkpoint.identity != after.model.checkpoint.identity
    assert_close(after.embed(TEXTS), -golden("embedding_gemma")["plain"])


@pytest.mark.slow
def test_a_decoder_of_ones_own_pools_if_it_says_so(tmp_path):
    (program := tmp_path / "mine.step").write_text('use "qwen3.step"\n')
    assert embedder("qwen3_embedding", "numpy", program=program).steps == ("decode",)
    program.write_text('use "qwen3.step"\npooled_decoder = true\n')
    check_embedder(embedder("qwen3_embedding", "numpy", program=program), "qwen3_embedding")


FIRSTS = {golden_config(case)["model_type"]: case for case in reversed(GOLDENS)}.values()


@pytest.mark.slow
@pytest.mark.parametrize("case", FIRSTS if EVERYTHING else ["gpt2", "gemma4_text", "gemma2", "mamba2", "phi3_long"])
def test_any_decoder_pools_the_states_that_its_head_reads(case):
    """`bench.decoder_states` holds those states against transformers."""
    texts = [list(range(3, 43)), [5, 7]]
    lane = golden_lane(case, "numpy", config={"pooling.mode": "mean"}, chunk=16)
    states = [lane.sequence().prefill(text, all_logits=True) for text in texts]
    config = lane.config.get("text_config", lane.config)
    assert states[0].shape[1] in (config.get("hidden_size"), config.get("n_embd"))
    assert_close(lane.embed(texts), [x.mean(0) for x in states], 1e-5)
