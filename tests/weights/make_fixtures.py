"""Makes tiny random checkpoints with transformers, and GGUF files from them with llama.cpp's converter.

    python tests/weights/make_fixtures.py PATH/TO/llama.cpp

Needs torch, transformers and sentencepiece. `fixtures/NAME/` is the source of each `fixtures/NAME-*.gguf`.
"""

import io
import json
import runpy
import shutil
import sys
from pathlib import Path

import sentencepiece
import tokenizers
import torch
import transformers

FIXTURES = Path(__file__).with_name("fixtures")
VOCABULARY = 320
TEXT = [
    "The sky is blue because the air scatters short waves more than long ones.",
    "A step program says what a model does for one token of one sequence.",
    "Why is the sea blue? The water takes the red out of the light, and the rest comes back.",
]
TEMPLATE = (
    "{% for message in messages %}<|start|>{{ message['role'] }}\n{{ message['content'] }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
COMMON = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2}
DECODER = COMMON | {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "rms_norm_eps": 1e-5,
}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "beta_fast": 16.0, "beta_slow": 2.0}
SCALED_ROPE = {"rope_theta": 500.0, "original_max_position_embeddings": 64}

CONFIGS = {
    "llama": transformers.LlamaConfig(**DECODER, head_dim=16, rope_parameters=LLAMA3 | SCALED_ROPE),
    "yarn": transformers.LlamaConfig(
        **DECODER, attention_bias=True, mlp_bias=True, tie_word_embeddings=True, rope_parameters=YARN | SCALED_ROPE
    ),
    "granitemoe": transformers.GraniteMoeConfig(
        **DECODER | {"intermediate_size": 32},
        num_local_experts=4,
        num_experts_per_tok=2,
        attention_multiplier=0.3,
        embedding_multiplier=12.0,
        residual_multiplier=0.22,
        logits_scaling=6.0,
        tie_word_embeddings=True,
    ),
    "gpt2": transformers.GPT2Config(**COMMON, n_embd=32, n_layer=2, n_head=4, n_positions=64, n_ctx=64),
    "mamba": transformers.MambaConfig(**COMMON, hidden_size=32, num_hidden_layers=2, state_size=8, time_step_rank=4),
    "gemma": transformers.GemmaConfig(**DECODER, head_dim=8),
}
# The source, the file's name, and the converter's options.
FILES = [
    ("llama", "llama-f32", "--outtype f32"),
    ("llama", "llama-q8_0", "--outtype q8_0"),
    ("llama", "llama-split", "--outtype bf16 --split-max-tensors 8"),
    ("yarn", "yarn-bf16", "--outtype bf16"),
    ("granitemoe", "granitemoe-bf16", "--outtype bf16"),
    ("granitemoe", "granitemoe-q8_0", "--outtype q8_0"),
    ("gpt2", "gpt2-bf16", "--outtype bf16"),
    ("gpt2", "gpt2-q8_0", "--outtype q8_0"),
    ("mamba", "mamba-bf16", "--outtype bf16"),
    ("gemma", "gemma-bf16", "--outtype bf16"),
]


def save_model(config, folder):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for weight in model.parameters():
            if weight.ndim == 1:  # biases start at 0 and norms at 1, where a wrong order would not show
                weight += 0.2 * torch.randn_like(weight)
            else:
                weight.normal_(std=weight.shape[-1] ** -0.5)
    model.to(torch.bfloat16).save_pretrained(folder)


def save_byte_pairs(folder):
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    special = ["<|pad|>", "<|start|>", "<|end|>"]
    tokenizer.train_from_iterator(TEXT, VOCABULARY, min_frequency=1, special_tokens=special, show_progress=False)
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": special[1], "eos_token": special[2]}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": TEMPLATE}))


def save_sentencepiece(folder):
    model = io.BytesIO()
    options = {"model_type": "bpe", "byte_fallback": True, "normalization_rule_name": "identity", "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXT), model_writer=model, vocab_size=VOCABULARY, **options
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())


def main(llama_cpp):
    sys.path[:0] = [str(llama_cpp), str(llama_cpp / "gguf-py")]
    from conversion.base import TextModel

    # The converter names a pre-tokenizer by a table of published vocabularies. Ours is new, and splits as GPT-2's does.
    TextModel.get_vocab_base_pre = lambda self, tokenizer: "gpt-2"

    shutil.rmtree(FIXTURES, ignore_errors=True)
    for name, config in CONFIGS.items():
        save_model(config, FIXTURES / name)
        (save_sentencepiece if name == "gemma" else save_byte_pairs)(FIXTURES / name)
    for source, name, options in FILES:
        sys.argv = ["convert", str(FIXTURES / source), "--outfile", str(FIXTURES / f"{name}.gguf"), *options.split()]
        runpy.run_path(str(llama_cpp / "convert_hf_to_gguf.py"), run_name="__main__")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
