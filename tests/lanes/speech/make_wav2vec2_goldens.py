"""Writes tiny wav2vec2 checkpoints, with the logits that transformers gives. It needs torch and transformers."""

from pathlib import Path

import numpy as np
import torch
from transformers import Wav2Vec2Config, Wav2Vec2FeatureExtractor, Wav2Vec2ForCTC

SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 24, "vocab_size": 8}
SIZES |= {"conv_dim": [8, 16, 8], "conv_kernel": [10, 3, 2], "conv_stride": [5, 2, 2]}
SIZES |= {"num_conv_pos_embedding_groups": 4, "mask_time_prob": 0}
LARGE = {"feat_extract_norm": "layer", "do_stable_layer_norm": True, "conv_bias": True}
VARIANTS = {"base": {"num_conv_pos_embeddings": 6}, "large": {"num_conv_pos_embeddings": 7, **LARGE}}


def main():
    torch.manual_seed(0)
    for name, variant in VARIANTS.items():
        model = Wav2Vec2ForCTC(Wav2Vec2Config(**SIZES, **variant)).eval().requires_grad_(False)
        for weight in model.parameters():
            weight.normal_(std=0.4)
        model.save_pretrained(folder := Path(__file__).with_name("wav2vec2") / name)
        samples = np.random.default_rng(0).standard_normal(499, np.float32)
        inputs = Wav2Vec2FeatureExtractor()(samples, sampling_rate=16000, return_tensors="pt")
        np.savez(folder / "expected.npz", samples=samples, logits=model(**inputs).logits[0].numpy())


if __name__ == "__main__":
    main()
