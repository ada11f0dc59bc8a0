"""Writes a tiny random Whisper into golden/, with what transformers hears in some signals. Needs torch.

python tests/lanes/speech/make_golden.py
"""

import json
import runpy
from pathlib import Path

import numpy as np
import tokenizers
import torch
import transformers
from safetensors.torch import save_file

FOLDER = Path(__file__).with_name("golden")
SHARED = runpy.run_path(Path(__file__).parents[2] / "support" / "tiny_whisper.py")
RATE, SECONDS, POSITIONS, BANDS = 16000, 2, 100, 128
LETTERS = "Ġabcdefghijklmnopqrstuvwxyz."
MARKERS = "endoftext startoftranscript en de fr translate transcribe startofprev nospeech notimestamps"
ID = {name: len(LETTERS) + number for number, name in enumerate(MARKERS.split())}

CONFIG = {
    **{"model_type": "whisper", "vocab_size": ID["notimestamps"] + POSITIONS + 2, "num_mel_bins": BANDS, "d_model": 32},
    **{"encoder_layers": 2, "encoder_attention_heads": 2, "encoder_ffn_dim": 64, "max_source_positions": POSITIONS},
    **{"decoder_layers": 2, "decoder_attention_heads": 1, "decoder_ffn_dim": 32, "max_target_positions": 24},
    **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), ID["endoftext"]),
    "decoder_start_token_id": ID["startoftranscript"],
}
PREPROCESSOR = {"feature_size": BANDS, "sampling_rate": RATE, "hop_length": 160, "n_fft": 400, "chunk_length": SECONDS}
GENERATION = {
    **{key: value for key, value in CONFIG.items() if key.endswith("_token_id")},
    "is_multilingual": True,
    "lang_to_id": {f"<|{name}|>": ID[name] for name in ("en", "de", "fr")},
    "task_to_id": {name: ID[name] for name in ("translate", "transcribe")},
    "prev_sot_token_id": ID["startofprev"],
    "no_timestamps_token_id": ID["notimestamps"],
    "max_initial_timestamp_index": 20,
    "max_length": CONFIG["max_target_positions"],
    "suppress_tokens": [3, 7, *range(ID["startoftranscript"], ID["notimestamps"])],
    "begin_suppress_tokens": [0, ID["endoftext"]],
}


def random_model():
    """Large weights, so that what it writes depends on what it hears. They are rounded to what bf16 holds."""
    model = transformers.WhisperForConditionalGeneration(transformers.WhisperConfig(**CONFIG))
    for name, weight in model.named_parameters():
        spread = 0.05 if "conv1" in name else 0.1 if "bias" in name else 1 if "decoder.embed_pos" in name else 0.3
        weight.copy_(spread * torch.randn(weight.shape) + name.endswith("norm.weight"))
        if "embed_tokens" in name:
            weight[ID["notimestamps"] :] *= 0.7  # else the many timestamps would crowd out the text
        weight.copy_(weight.bfloat16())
    model.generation_config = transformers.GenerationConfig(**GENERATION)
    return model.eval()


def tokenizer():
    made = tokenizers.Tokenizer(tokenizers.models.BPE({letter: number for number, letter in enumerate(LETTERS)}, []))
    made.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    made.decoder = tokenizers.decoders.ByteLevel()
    made.add_special_tokens([f"<|{name}|>" for name in ID])
    return made


def features_of(samples):
    whole = {"truncation": False, "padding": "longest"} if len(samples) > SECONDS * RATE else {}
    front_end = transformers.WhisperFeatureExtractor(**PREPROCESSOR)
    return front_end(samples, sampling_rate=RATE, return_tensors="pt", **whole).input_features


def heard(model, seconds, seed, asked):
    features = features_of(SHARED["chirps"](seconds, seed))
    detected = int(model.detect_language(features, num_segment_frames=2 * POSITIONS))
    language = asked.get("language") or next(name for name in ID if ID[name] == detected)
    prompt = "prompt" in asked and [ID["startofprev"], *tokenizer().encode(" " + asked["prompt"]).ids]
    segments = model.generate(
        features,
        language=language,
        task=asked.get("task", "transcribe"),
        prompt_ids=torch.tensor(prompt) if prompt else None,
        return_timestamps=asked.get("timestamps", True),
        return_segments=True,
    )["segments"][0]
    timed = [[round(float(x["start"]), 2), round(float(x["end"]), 2), x["tokens"].tolist()] for x in segments]
    return {"language": language, "segments": timed}


def main():
    torch.manual_seed(0)
    model, tokens = random_model(), torch.randint(CONFIG["vocab_size"], (CONFIG["max_target_positions"],))
    FOLDER.mkdir(exist_ok=True)
    weights = {name: weight.bfloat16() for name, weight in model.named_parameters()}
    save_file(weights, FOLDER / "model.safetensors", metadata={"format": "pt"})
    tokenizer().save(str(FOLDER / "tokenizer.json"), pretty=False)
    expected = {name: heard(model, *case) for name, case in SHARED["CASES"].items()}
    files = {"config": CONFIG, "preprocessor_config": PREPROCESSOR, "generation_config": GENERATION}
    for name, content in {**files, "expected": expected}.items():
        (FOLDER / f"{name}.json").write_text(json.dumps(content) + "\n")
    features = features_of(SHARED["chirps"](1.5, 0))
    logits = model(features, decoder_input_ids=tokens[None]).logits[0]
    np.savez(FOLDER / "expected.npz", tokens=tokens.numpy().astype(np.int32), logits=logits.numpy())


if __name__ == "__main__":
    with torch.no_grad():
        main()
