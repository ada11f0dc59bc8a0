"""Writes tiny random checkpoints with vision towers, and what transformers gives for them, into encoder_goldens/.

    python tests/programs/make_vision_goldens.py [case ...]

Needs torch, torchvision, transformers and pillow. Each family's own processor makes the model's inputs.
"""

import copy
import sys
import zlib

import numpy as np
import torch
import transformers
from golden_configs import CASES, GEMMA3, GEMMA4, GEMMA4_EXPERTS, GEMMA4_SMALL, MINISTRAL3, UNIFIED, wrapped
from make_encoder_goldens import FOLDER, MARKERS, PREPROCESSOR, TOWER, write
from make_goldens import random_model
from PIL import Image
from safetensors.torch import load_file
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors

PICTURES = [(13, 18, 3), (61, 5, 3)]
TEXT = "hi\n{0}{0}\nso what"
START, END, IMAGE = "<start>", "<end>", "<image>"
SPECIAL = {"<bos>": 1, "[IMG_BREAK]": 62, "[IMG_END]": 63, START: 64, END: 65, IMAGE: 66}
SMALL = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 2}
LEVELS = {key: PREPROCESSOR[key] for key in ("image_mean", "image_std")}
DEEPSTACK = TOWER | {"hidden_size": 8, "num_heads": 1, "num_position_embeddings": 25, "intermediate_size": 8}
DEEPSTACK |= {"depth": 3, "deepstack_visual_indexes": [0, 2]}
GEMMA4_TOWER = SMALL | {
    "num_key_value_heads": 1,
    "head_dim": 8,
    "pooling_kernel_size": 2,
    "position_embedding_size": 64,
}
GEMMA4_TOWER |= {"rope_parameters": {"rope_type": "default", "rope_theta": 20.0}}
GEMMA4_IDS = {"boi_token_id": 64, "eoi_token_id": 65, "image_token_id": 66}
BUDGET = {"max_soft_tokens": 70}
LONG = {"max_position_embeddings": 192}
TWO_KINDS = {"layer_types": GEMMA4["layer_types"], "intermediate_size": 16, "sliding_window": 9}
# The config, the preprocessor's config, and what stands for an image in a prompt's text.
SETTINGS = {
    "gemma3_vision": (
        wrapped("gemma3", GEMMA3 | TWO_KINDS, SMALL | {"image_size": 12, "vision_use_head": False})
        | {"mm_tokens_per_image": 9, "boi_token_index": 64, "eoi_token_index": 65, "image_token_index": 66},
        LEVELS | {"size": {"height": 12, "width": 12}},
        START,
    ),
    "gemma4_vision": (
        wrapped("gemma4", GEMMA4_SMALL | LONG, GEMMA4_TOWER | {"use_clipped_linears": True}, **GEMMA4_IDS),
        BUDGET,
        IMAGE,
    ),
    "gemma4_moe_vision": (
        wrapped("gemma4", GEMMA4_EXPERTS | LONG, GEMMA4_TOWER | {"standardize": True}, **GEMMA4_IDS),
        BUDGET,
        IMAGE,
    ),
    "gemma4_unified_vision": (
        wrapped("gemma4_unified", UNIFIED | LONG | {"sliding_window": 80}, **GEMMA4_IDS)
        | {
            "vision_config": {
                "patch_size": 2,
                "pooling_kernel_size": 2,
                "mm_posemb_size": 32,
                "mm_embed_dim": 16,
                "output_proj_dims": 16,
            }
        },
        BUDGET,
        IMAGE,
    ),
    "mistral3_vision": (
        wrapped("mistral3", MINISTRAL3, SMALL | {"hidden_act": "silu", "rope_theta": 20.0}, image_token_index=66),
        {"size": {"longest_edge": 18}},
        IMAGE,
    ),
    "qwen3_vl_vision": (CASES["qwen3_vl"] | MARKERS | {"vision_config": DEEPSTACK}, PREPROCESSOR, START + IMAGE + END),
    "qwen3_vl_moe_vision": (
        CASES["qwen3_vl_moe"] | MARKERS | {"vision_config": DEEPSTACK},
        PREPROCESSOR,
        START + IMAGE + END,
    ),
}


def letters():
    """As in Gemma's vocabulary, a run of line ends is one token."""
    pieces = ["<pad>", "<bos>", "<eos>", " ", *"abcdefghijklmnopqrstuvwxyz", *("\n" * count for count in range(1, 6))]
    pieces += [f"<unused{token}>" for token in range(len(pieces), 62)] + [*SPECIAL][1:]
    tokenizer = Tokenizer(models.WordLevel({piece: token for token, piece in enumerate(pieces)}, "<pad>"))
    tokenizer.add_special_tokens([*SPECIAL])
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Split(Regex("\n+|."), "isolated"), decoders.Fuse()
    tokenizer.post_processor = processors.TemplateProcessing(single="<bos> $A", special_tokens=[("<bos>", 1)])
    return tokenizer


def image_processor(config, preprocessor):
    """The family's own, with the tower's sizes. Like lanec, these resize with pillow."""
    tower, kind, settings = config.vision_config, config.model_type, copy.deepcopy(preprocessor)
    if kind == "gemma3":
        return transformers.Gemma3ImageProcessorPil(**settings)
    if kind == "mistral3":
        return transformers.PixtralImageProcessorPil(
            **settings, patch_size=tower.patch_size * config.spatial_merge_size
        )
    if kind == "gemma4":
        sizes = {"patch_size": tower.patch_size, "pooling_kernel_size": tower.pooling_kernel_size}
        return transformers.Gemma4ImageProcessorPil(**settings, **sizes)
    if kind == "gemma4_unified":  # its own resizes with torchvision, and joins the same patches into whole cells
        return transformers.Gemma4ImageProcessorPil(
            **settings, patch_size=tower.model_patch_size, pooling_kernel_size=1
        )
    sizes = {"patch_size": tower.patch_size, "merge_size": tower.spatial_merge_size}
    return transformers.Qwen2VLImageProcessorPil(**settings | sizes, temporal_patch_size=tower.temporal_patch_size)


def processor_for(config, images):
    """It writes each image's tokens into the text."""
    names = {"boi_token": START, "eoi_token": END, "image_token": IMAGE}
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=letters(), extra_special_tokens=names, pad_token="<pad>"
    )
    if config.model_type == "gemma3":
        return transformers.Gemma3Processor(images, tokenizer, image_seq_length=config.mm_tokens_per_image)
    if config.model_type == "mistral3":
        return transformers.PixtralProcessor(images, tokenizer, images.patch_size, image_token=IMAGE)
    if config.model_type.startswith("gemma4"):
        tokenizer.boa_token = tokenizer.eoa_token = ""
        sound, video = transformers.Gemma4AudioFeatureExtractor(), transformers.Gemma4VideoProcessor()
        return transformers.Gemma4Processor(sound, images, tokenizer, video)
    return transformers.Qwen3VLProcessor(images, tokenizer, transformers.Qwen3VLVideoProcessor())


def vision(case):
    settings, preprocessor, place = SETTINGS[case]
    model, random = random_model(settings), np.random.default_rng(0)
    for name, bound in model.named_buffers():
        if name.endswith(("put_min", "put_max")):
            bound.copy_((1 + torch.rand(())).bfloat16() * (-1 if name.endswith("min") else 1))
    pictures = [random.integers(256, size=shape, dtype=np.uint8) for shape in PICTURES]
    processor, text = processor_for(model.config, image_processor(model.config, preprocessor)), TEXT.format(place)
    inputs = processor(images=[[Image.fromarray(picture) for picture in pictures]], text=[text], return_tensors="pt")
    tokens = inputs["input_ids"]
    logits = model(**inputs).logits[0, -8:]  # after the last image
    answer = model.generate(**inputs, max_new_tokens=8, do_sample=False, eos_token_id=None)[0, tokens.shape[1] :]
    model.save_pretrained(FOLDER / case)
    weights = {name: weight.clone() for name, weight in load_file(FOLDER / case / "model.safetensors").items()}
    files = {"config.json": settings, "preprocessor_config.json": preprocessor, "tokenizer.json": letters()}
    named = {f"picture{number}": picture for number, picture in enumerate(pictures)}
    write(case, weights, files, text=text, tokens=tokens[0], logits=logits, answer=answer, **named)


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    for case in sys.argv[1:] or SETTINGS:
        torch.manual_seed(zlib.crc32(case.encode()))
        vision(case)
