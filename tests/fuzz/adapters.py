"""A damaged LoRA adapter is read, and a sequence runs with it."""

import warnings
from functools import cache

from safetensors.numpy import load_file, save_file

import lanec

from .checkpoints import GOLDENS, TESTS, copied
from .damage import damage_safetensors, damage_text_file, damaged_tensors

OPTIONAL = {"alpha_pattern": {"q_proj": 4, "layers.0.*": 2.5}, "lora_alpha": 8, "use_rslora": True}


@cache
def lane():
    return lanec.compile(weights=GOLDENS / "llama_untied_biases", target="numpy", context=8, lora_rank=4)


def case(random, scratch):
    folder, roll = copied(TESTS / "lanes/peft", scratch), random.random()
    weights = folder / "adapter_model.safetensors"
    if roll < 0.4:
        damage_text_file(random, folder / "adapter_config.json", OPTIONAL)
    elif roll < 0.6:
        damage_safetensors(random, weights)
    else:
        save_file(damaged_tensors(random, load_file(weights)), weights)
    with warnings.catch_warnings(), lane().sequence() as sequence:
        warnings.simplefilter("ignore")
        sequence.adapt(folder)
        sequence.decode(1)
