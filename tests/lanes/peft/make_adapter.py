"""Writes an adapter with PEFT itself, and the logits that PEFT gives with it. It needs torch, transformers and peft."""

from pathlib import Path

import numpy as np
import peft
import torch
import transformers

HERE = Path(__file__).parent

torch.manual_seed(0)
base = HERE.parents[1] / "programs" / "goldens" / "llama_untied_biases"
model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
model.name_or_path = base.name
config = peft.LoraConfig(
    r=4,
    lora_alpha=6,
    init_lora_weights=False,
    target_modules=["q_proj", "v_proj", "down_proj"],
    rank_pattern={"v_proj": 2},
    alpha_pattern={"layers.1.mlp.down_proj": 20},
    use_rslora=True,
)
adapted = peft.get_peft_model(model, config).eval()
adapted.save_pretrained(HERE, save_embedding_layers=False)
(HERE / "README.md").unlink()
np.save(HERE / "logits.npy", adapted(torch.arange(20)[None]).logits[0].detach().numpy())
