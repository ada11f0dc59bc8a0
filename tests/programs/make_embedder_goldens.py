"""Writes tiny random embedders and rerankers, what sentence-transformers gives for them, and their GGUF files.

    python tests/programs/make_embedder_goldens.py PATH/TO/llama.cpp [case ...]

Encoders go into encoder_goldens/, and decoders into pooled_decoders/. Needs sentence-transformers, sentencepiece and
protobuf. sentence-transformers writes each module's files itself.
"""

import copy
import json
import shutil
import sys
import tempfile
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np
import sentencepiece
import torch
import transformers
from safetensors.torch import load_file, save_file
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.base.modules import Transformer
from sentence_transformers.cross_encoder.modules import LogitScore
from sentence_transformers.sentence_transformer.modules import Dense, LayerNorm, Normalize, Pooling
from sentencepiece.sentencepiece_model_pb2 import ModelProto
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

sys.path.append(str(Path(__file__).parents[2]))
from bench.converting import convert

TEXTS = ["A cat", "", "the quick brown fox jumps over the lazy dog", "Zébras  graze, \uff21 犬", "a <pad> b"]
QUERY, PROMPTS = "who jumps", {"query": "the fox: ", "document": ""}
CORPUS = ["the quick brown fox jumps over the lazy dog", "A cat, who grazes: a Zebra", "yes no", "yes", "no"] * 9
TEMPLATE = (
    "<s>{% for role in ['system', 'query', 'document'] %}{% for message in messages if message.role == role %}"
    "{{ role[0] }}:{{ message.content }}</s>{% endfor %}{% endfor %}yes"
)
D, IDENTITY = 32, torch.nn.Identity()
SIZES = {"hidden_size": D, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
SIZES |= {"max_position_embeddings": 96}
BERT = SIZES | {"layer_norm_eps": 0.01}
ROBERTA = BERT | {"pad_token_id": 1, "type_vocab_size": 1}
DISTILBERT = {"dim": D, "n_layers": 2, "n_heads": 2, "hidden_dim": 32, "max_position_embeddings": 96}
MODERN = SIZES | {"norm_eps": 0.01, "local_attention": 6, "global_attn_every_n_layers": 2, "pad_token_id": 1}
MODERN |= {"global_rope_theta": 200.0, "local_rope_theta": 20.0, "bos_token_id": 0, "eos_token_id": 2}
MODERN |= {"cls_token_id": 0, "sep_token_id": 2, "layer_norm_eps": 0.01}  # llama.cpp needs that key
BIASES = dict.fromkeys(["attention_bias", "mlp_bias", "norm_bias", "classifier_bias"], True)
NOMIC = BERT | {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0}, "type_vocab_size": 2}
NOMIC_OWN = {"n_embd": D, "n_head": 2, "n_layer": 2, "n_inner": 32, "n_positions": 8192, "rotary_emb_base": 100.0}
NOMIC_OWN |= {"activation_function": "swiglu", "rotary_emb_fraction": 1.0, "rotary_emb_scale_base": None}
NOMIC_OWN |= dict.fromkeys(["causal", "prenorm", "qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias"], False)
NOMIC_OWN |= {"rotary_emb_interleaved": False}
DECODER = SIZES | {"num_key_value_heads": 1, "head_dim": 16, "rope_theta": 100.0, "rms_norm_eps": 0.01}
DECODER |= {"tie_word_embeddings": True, "max_position_embeddings": 256, "pad_token_id": 1}
GEMMA = DECODER | {"use_bidirectional_attention": True, "sliding_window": 6, "query_pre_attn_scalar": 16}
GEMMA |= {"num_hidden_layers": 6, "rope_local_base_freq": 20.0}  # a GGUF file has one full layer in six


def word_pieces(lower):
    tokenizer = Tokenizer(models.WordPiece(unk_token="[UNK]"))
    letters = [*"abcdefghijklmnopqrstuvwxyzAZé,:犬"]
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "##ck", *letters, *(f"##{x}" for x in letters)]
    tokenizer.model = models.WordPiece({piece: index for index, piece in enumerate(pieces)}, unk_token="[UNK]")
    tokenizer.add_special_tokens(pieces[:5])
    tokenizer.normalizer = normalizers.BertNormalizer(lowercase=lower)
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    return tokenizer, {"tokenizer_class": "BertTokenizer", "do_lower_case": lower, **names("[CLS] [PAD] [SEP] [UNK]")}


def names(tokens="<s> <pad> </s> <unk>"):
    start, pad, end, unknown = tokens.split()
    return {"cls_token": start, "pad_token": pad, "sep_token": end, "unk_token": unknown}


def byte_pairs(single="<s> $A </s>", pair="<s> $A </s> </s> $B </s>", **settings):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet, special = pre_tokenizers.ByteLevel.alphabet(), ["<s>", "<pad>", "</s>", "<unk>"]
    trainer = trainers.BpeTrainer(
        vocab_size=288, initial_alphabet=alphabet, special_tokens=special, show_progress=False
    )
    tokenizer.train_from_iterator(CORPUS, trainer)
    tokenizer.post_processor = processors.TemplateProcessing(single, pair, [("<s>", 0), ("</s>", 2)])
    ends = {"bos_token": "<s>", "eos_token": "</s>"}
    return tokenizer, {"tokenizer_class": "PreTrainedTokenizerFast", **names(), **ends, **settings}


def sentence_pieces(scratch):
    """With a table of characters that has one rule, and the ids that XLM-RoBERTa gives SentencePiece's."""
    (rules := scratch / "rules.tsv").write_text("FF21\t41\n")
    with (scratch / "sentencepiece.bpe.model").open("wb") as file:
        options = {"vocab_size": 40, "normalization_rule_tsv": str(rules), "minloglevel": 2, "hard_vocab_limit": False}
        sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(CORPUS), model_writer=file, **options)
    model, special = ModelProto.FromString(Path(file.name).read_bytes()), ["<s>", "<pad>", "</s>", "<unk>"]
    pieces = [*((text, 0.0) for text in special), *((x.piece, x.score) for x in model.pieces[3:]), ("<mask>", 0.0)]
    tokenizer = Tokenizer(models.Unigram(pieces, unk_id=3))
    tokenizer.add_special_tokens([*special, "<mask>"])
    tokenizer.normalizer = normalizers.Precompiled(model.normalizer_spec.precompiled_charsmap)
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    frames = "<s> $A </s>", "<s> $A </s> </s> $B </s>", [("<s>", 0), ("</s>", 2)]
    tokenizer.post_processor = processors.TemplateProcessing(*frames)
    return tokenizer, {"tokenizer_class": "XLMRobertaTokenizer", **names(), "bos_token": "<s>", "eos_token": "</s>"}


TOKENIZERS = {
    "uncased": lambda _: word_pieces(lower=True),
    "cased": lambda _: word_pieces(lower=False),
    "roberta": lambda _: byte_pairs(),
    "one separator": lambda _: byte_pairs(pair="<s> $A </s> $B </s>"),
    "end only": lambda _: byte_pairs("$A </s>", "$A $B </s>", padding_side="left"),
    "chat": lambda _: byte_pairs("$A", "$A $B", padding_side="left", chat_template=TEMPLATE),
    "unigram": sentence_pieces,
}


class Case(NamedTuple):
    architecture: str
    settings: dict
    tokenizer: str
    modules: object = None  # makes those after the model
    converts: bool = False


def pooled(mode):
    return lambda _: [Pooling(D, mode), Normalize()]


def projected(_):
    return [Pooling(D, "mean"), Dense(D, 48, False, IDENTITY), Dense(48, D, False, IDENTITY), Normalize()]


def every_module(_):
    first = [Pooling(D, "max", include_prompt=False), Dense(D, 24, use_residual=True), Normalize(), LayerNorm(24)]
    return [*first, Dense(24, 24, activation_function=torch.nn.ReLU(), use_residual=True)]


def scoring_modules(_):
    last = Dense(D, 1, activation_function=IDENTITY, module_output_name="scores")
    return [Pooling(D, "cls"), Dense(D, D, False, torch.nn.GELU()), LayerNorm(D), last]


def yes_or_no(tokenizer):
    return [LogitScore(tokenizer.token_to_id("yes"), tokenizer.token_to_id("no"))]


CASES = {
    "bert_cased": Case("BertModel", BERT | {"type_vocab_size": 2}, "cased", pooled("mean"), True),
    "roberta": Case("RobertaModel", ROBERTA, "roberta", pooled("cls"), True),
    "xlm_roberta": Case("XLMRobertaModel", ROBERTA, "unigram", pooled("mean"), True),
    "xlm_roberta_scores": Case("XLMRobertaForSequenceClassification", ROBERTA, "unigram", None, True),
    "mpnet": Case("MPNetModel", BERT, "roberta", every_module),
    "mpnet_scores": Case("MPNetForSequenceClassification", BERT, "roberta"),
    "distilbert": Case("DistilBertModel", DISTILBERT, "uncased", pooled("mean"), True),
    "distilbert_scores": Case("DistilBertForSequenceClassification", DISTILBERT, "uncased", None, True),
    "modernbert": Case("ModernBertModel", MODERN, "one separator", pooled("cls"), True),
    "modernbert_scores": Case(
        "ModernBertForSequenceClassification", MODERN | {"classifier_pooling": "mean"}, "one separator", None, True
    ),
    "modernbert_with_biases_scores": Case("ModernBertForSequenceClassification", MODERN | BIASES, "one separator"),
    "modernbert_with_modules_scores": Case("ModernBertModel", MODERN, "one separator", scoring_modules),
    "nomic_bert": Case("NomicBertModel", NOMIC | NOMIC_OWN, "uncased", pooled("mean"), True),
    "nomic_bert_scores": Case("NomicBertForSequenceClassification", NOMIC, "uncased"),
    "embedding_gemma": Case("Gemma3TextModel", GEMMA, "roberta", projected, True),
    "qwen3_embedding": Case("Qwen3Model", DECODER, "end only", pooled("lasttoken"), True),
    "qwen3_scores": Case("Qwen3ForCausalLM", DECODER, "chat", yes_or_no, True),
    "llama_embedding": Case("LlamaModel", DECODER | {"tie_word_embeddings": False}, "roberta", every_module),
    "llama_scores": Case("LlamaForSequenceClassification", DECODER, "roberta"),
}
KEPT = {"modules.json", "model.safetensors", "config_sentence_transformers.json", "sentence_bert_config.json"}


def randomise(model):
    for name, weight in model.named_parameters():
        gain = weight.ndim == 1 and name.endswith("weight") and bool(weight.any())  # unless the norm adds 1 itself
        weight.copy_((0.3 * torch.randn(weight.shape) + gain).bfloat16())
    return model


def write(name, case, scratch):
    is_decoder, scores = name.startswith(("qwen3", "llama")), name.endswith("_scores")
    folder = Path(__file__).with_name("pooled_decoders" if is_decoder else "encoder_goldens") / name
    tokenizer, tokenizer_settings = TOKENIZERS[case.tokenizer](scratch)
    kind = getattr(transformers, case.architecture)
    config = {"model_type": kind.config_class.model_type, "architectures": [case.architecture], **case.settings}
    config |= {"vocab_size": tokenizer.get_vocab_size()} | ({"id2label": {"0": "LABEL_0"}} if scores else {})
    randomise(kind(kind.config_class(**copy.deepcopy(config)))).save_pretrained(scratch / "model")
    if name == "qwen3_embedding":
        config["architectures"] = ["Qwen3ForCausalLM"]  # as the released ones say, though they have no head
    files = {"config.json": json.dumps(config), "tokenizer.json": tokenizer.to_str()}
    files["tokenizer_config.json"] = json.dumps(tokenizer_settings)
    for file, text in files.items():
        (scratch / "model" / file).write_text(text + "\n")

    tasks = {"Model": "feature-extraction", "Classification": "sequence-classification", "LM": "text-generation"}
    task = next(task for ending, task in tasks.items() if case.architecture.endswith(ending))
    modules = [Transformer(str(scratch / "model"), transformer_task=task)]
    modules += map(randomise, case.modules(tokenizer) if case.modules else [])
    (CrossEncoder if scores else SentenceTransformer)(modules=modules, prompts=PROMPTS).save(str(scratch / "saved"))
    shutil.rmtree(folder, ignore_errors=True)
    for path in (scratch / "saved").rglob("*.*"):
        if path.name in KEPT or path.parent.name != "saved":
            (copied := folder / path.relative_to(scratch / "saved")).parent.mkdir(parents=True, exist_ok=True)
            if path.suffix == ".json":
                copied.write_text(json.dumps(json.loads(path.read_text())) + "\n")
            else:
                save_file({key: x.bfloat16() for key, x in load_file(path).items()}, copied, {"format": "pt"})
    for file, text in files.items():
        (folder / file).write_text(text + "\n")
    np.savez_compressed(folder / "expected.npz", texts=TEXTS, query=QUERY, **results(folder, scores))
    return folder


def results(folder, scores):
    """Each text runs alone, since padding on the left moves some models' positions."""
    options = {"model_kwargs": {"dtype": torch.float32, "attn_implementation": "eager"}}
    if not scores:
        model = SentenceTransformer(str(folder), **options)
        return {"plain": model.encode(TEXTS, batch_size=1), "prompted": model.encode_query(TEXTS, batch_size=1)}
    model, pairs = CrossEncoder(str(folder), **options), [(QUERY, text) for text in TEXTS]
    prompted = model.predict(pairs, prompt_name="query", batch_size=1)
    return {"plain": model.predict(pairs, batch_size=1), "prompted": prompted}


def to_gguf(llama_cpp, folder, scratch):
    source = Path(shutil.copytree(folder, scratch / ("qwen3-reranker" if folder.name == "qwen3_scores" else "source")))
    for path in scratch.glob("*.model"):
        shutil.copy(path, source)
    flags = ["--sentence-transformers-dense-modules"]
    convert(llama_cpp, source, folder.with_suffix(".gguf"), "bf16", *flags, pretokenizer="gpt-2")


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    llama_cpp, *chosen = sys.argv[1:]  # the converter replaces sys.argv
    for name in chosen or CASES:
        torch.manual_seed(zlib.crc32(name.encode()))
        with tempfile.TemporaryDirectory() as scratch:
            folder = write(name, CASES[name], Path(scratch))
            if CASES[name].converts:
                to_gguf(Path(llama_cpp), folder, Path(scratch))
