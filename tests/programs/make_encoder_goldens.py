"""Writes tiny random BERT, T5 and vision checkpoints, and what transformers gives for them, into encoder_goldens/.

    python tests/programs/make_encoder_goldens.py

Needs torch, transformers and pillow.
"""

import copy
import itertools
import json
import shutil
import string
import zlib
from pathlib import Path

import numpy as np
import torch
import transformers
from golden_configs import CASES
from make_goldens import random_model
from PIL import Image
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

FOLDER = Path(__file__).with_name("encoder_goldens")
LETTERS = string.ascii_lowercase
TEXTS = ["A cat", "", "the quick brown fox jumps over the lazy dog", "b", "Zebras graze"]
QUERY = "who jumps"
LIMIT = 16  # tokens, for the texts that are cut
BERT = {"model_type": "bert", "vocab_size": 56, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
BERT |= {"intermediate_size": 48, "max_position_embeddings": 64, "layer_norm_eps": 0.01}
T5 = {"model_type": "t5", "vocab_size": 30, "d_model": 24, "d_kv": 16, "d_ff": 40, "num_heads": 2, "num_layers": 2}
T5 |= {"n_positions": 48, "relative_attention_num_buckets": 8, "relative_attention_max_distance": 16}
T5 |= {"decoder_start_token_id": 0, "eos_token_id": 1, "layer_norm_epsilon": 0.01}
FLAN = T5 | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False, "num_decoder_layers": 1}
SEARCHES = [(1, 1.0), (2, 1.0), (4, 1.0), (4, 0.0), (3, 2.0)]  # beams, and the length penalty
ENDS = [[1], [1, 12, 22]]  # with more end tokens, beams finish at many lengths
TOWER = {"depth": 2, "hidden_size": 32, "intermediate_size": 24, "num_heads": 2, "out_hidden_size": 32, "patch_size": 2}
MARKERS = {"image_token_id": 66, "vision_start_token_id": 64, "vision_end_token_id": 65}
PREPROCESSOR = {"patch_size": 2, "merge_size": 2, "size": {"shortest_edge": 64, "longest_edge": 256}}
PREPROCESSOR |= {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.5, 0.3, 0.4]}
PICTURES = [(13, 18, 3), (61, 23, 3), (3, 5, 4)]  # rounded; shrunk; grown, and transparent


def randomised(kind, settings):
    model = kind.from_config(transformers.AutoConfig.for_model(**copy.deepcopy(settings)), attn_implementation="eager")
    if settings.get("tie_word_embeddings") is False:
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
    for name, weight in model.named_parameters():
        gain = weight.ndim == 1 and name.endswith("weight")
        spread = 1 if "shared" in name or "relative" in name else 0.3
        weight.copy_((spread * torch.randn(weight.shape) + gain).bfloat16())
    return model.eval()


def write(case, weights, files, **expected):
    folder = FOLDER / case
    shutil.rmtree(folder, ignore_errors=True)
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content.to_str() if name == "tokenizer.json" else json.dumps(content) + "\n")
    save_file({name: weight.bfloat16() for name, weight in weights.items()}, folder / "model.safetensors")
    np.savez_compressed(folder / "expected.npz", **expected)


def word_pieces():
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *LETTERS, *(f"##{letter}" for letter in LETTERS)]
    tokenizer = Tokenizer(models.WordPiece({piece: index for index, piece in enumerate(pieces)}, unk_token="[UNK]"))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    return tokenizer


def padded(*texts, **options):
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=word_pieces(), pad_token="[PAD]")
    return tokenizer(*texts, padding=True, return_token_type_ids=True, return_tensors="pt", **options)


def bert(case):
    model, inputs = randomised(transformers.AutoModel, BERT), padded(TEXTS)
    modules = [("Transformer", ""), ("Pooling", "1_Pooling"), ("Normalize", "2_Normalize")]
    files = {
        "config.json": BERT,
        "tokenizer.json": word_pieces(),
        "modules.json": [{"path": path, "type": f"sentence_transformers.models.{kind}"} for kind, path in modules],
        "1_Pooling/config.json": {"pooling_mode_cls_token": False, "pooling_mode_mean_tokens": True},
        "sentence_bert_config.json": {"max_seq_length": 48},
    }
    results, cut = model(**inputs), model(**padded(TEXTS[2:3], truncation=True, max_length=LIMIT))
    expected = {"hidden": results.last_hidden_state, "pooler": results.pooler_output, "cut": cut.last_hidden_state[0]}
    write(case, model.state_dict(), files, texts=TEXTS, lengths=inputs.attention_mask.sum(1), **expected)


def bert_scores(case):
    settings = BERT | {"architectures": ["BertForSequenceClassification"], "id2label": {"0": "LABEL_0"}}
    model = randomised(transformers.AutoModelForSequenceClassification, settings)
    old_names = {
        name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): weight
        for name, weight in model.state_dict().items()
    }
    pairs = [QUERY] * len(TEXTS), TEXTS
    whole, cut = (model(**padded(*pairs, **o)).logits[:, 0] for o in ({}, {"truncation": True, "max_length": LIMIT}))
    files = {"config.json": settings, "tokenizer.json": word_pieces()}
    write(case, old_names, files, query=QUERY, texts=TEXTS, logits=whole, cut=cut)


def sentence_pieces():
    pieces = ["<pad>", "</s>", "<unk>", "▁", *LETTERS[:13], *(f"▁{letter}" for letter in LETTERS[:13])]
    tokenizer = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], unk_id=2))
    tokenizer.add_special_tokens(pieces[:3])
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    tokenizer.post_processor = processors.TemplateProcessing(single="$A </s>", special_tokens=[("</s>", 1)])
    return tokenizer


def t5(case):
    settings = FLAN if case == "t5_flan" else T5
    model, tokenizer = randomised(transformers.AutoModelForSeq2SeqLM, settings), sentence_pieces()
    source, tokens = torch.randint(30, (37,)), torch.randint(30, (40,))
    logits = model(input_ids=source[None], decoder_input_ids=tokens[None]).logits[0]
    answers = []
    for text in ["a bad cafe", "", "he hid a black leaf"]:
        for (beams, penalty), ends in itertools.product(SEARCHES, ENDS):
            options = {"num_beams": beams, "length_penalty": penalty} if beams > 1 else {}
            prompt = torch.tensor([tokenizer.encode(text).ids])
            ids = model.generate(prompt, max_new_tokens=12, eos_token_id=ends, **options)[0, 1:].tolist()
            ids = list(itertools.takewhile(lambda token, ends=ends: token not in ends, ids))
            answer = {"tokens": ids, "text": tokenizer.decode(ids, skip_special_tokens=False)}
            answers.append({"prompt": text, "beams": beams, "length_penalty": penalty, "ends": ends} | answer)
    copies = ("embed_tokens",) if case == "t5_flan" else ("embed_tokens", "lm_head")
    weights = {name: x for name, x in model.state_dict().items() if not any(part in name for part in copies)}
    files = {"config.json": settings, "tokenizer.json": tokenizer, "answers.json": answers}
    write(case, weights, files, source=source, tokens=tokens, logits=logits)


def vision(case):
    settings = (
        CASES[case.removesuffix("_vision")] | MARKERS | {"vision_config": TOWER | {"num_position_embeddings": 25}}
    )
    model, random = random_model(settings), np.random.default_rng(0)
    pictures = [random.integers(256, size=shape, dtype=np.uint8) for shape in PICTURES]
    processor = transformers.Qwen2VLImageProcessorPil(**copy.deepcopy(PREPROCESSOR))
    inputs = processor([Image.fromarray(picture) for picture in pictures], return_tensors="pt")
    prompt = np.array([5, 9, 64, 66, 65, 7, 64, 66, 65, 64, 66, 65, 11, 3, 20])
    repeats = np.ones(len(prompt), int)
    repeats[prompt == 66] = inputs.image_grid_thw.prod(1) // 4
    tokens = torch.tensor(prompt.repeat(repeats))[None]
    inputs |= {"input_ids": tokens, "mm_token_type_ids": (tokens == 66).int()}
    logits = model(**inputs).logits[0]
    answer = model.generate(**inputs, max_new_tokens=8, do_sample=False, eos_token_id=None)[0, tokens.shape[1] :]
    model.save_pretrained(FOLDER / case, save_original_format="moe" not in case)
    weights = {name: weight.clone() for name, weight in load_file(FOLDER / case / "model.safetensors").items()}
    files = {"config.json": settings, "preprocessor_config.json": PREPROCESSOR}
    named = {f"picture{number}": picture for number, picture in enumerate(pictures)}
    write(case, weights, files, prompt=prompt, tokens=tokens[0], logits=logits, answer=answer, **named)


MAKERS = {"bert": bert, "bert_scores": bert_scores, "t5": t5, "t5_flan": t5}
MAKERS |= {"qwen3_5_vision": vision, "qwen3_5_moe_vision": vision}

if __name__ == "__main__":
    torch.set_grad_enabled(False)
    for case, make in MAKERS.items():
        torch.manual_seed(zlib.crc32(case.encode()))
        make(case)
