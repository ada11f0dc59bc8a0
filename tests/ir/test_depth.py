"""What a layer of each kind costs, and what must not grow with the number of layers."""

from functools import cache

import pytest
from goldens import golden_config
from plans import planned

from lanec.codegen.cpu.emit import emit
from lanec.lang.lifter import lift
from lanec.lang.sources import bundled_program

ATTENTION = {"hidden_size": 576, "num_attention_heads": 9, "num_key_value_heads": 3, "head_dim": 64}
EXPERTS = {"num_local_experts": 32, "num_experts": 32, "num_experts_per_tok": 8, "moe_intermediate_size": 256}
DELTA = {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "layer_types": ["linear_attention"] * 12}

# Real sizes, since small matmuls fuse more freely, and the most waves that a layer may take.
MODELS = {
    "llama": (ATTENTION | {"intermediate_size": 1536}, 5),
    "granitemoe": (ATTENTION | EXPERTS | {"intermediate_size": 512}, 7),
    "mamba2": ({"hidden_size": 768, "num_heads": 24, "head_dim": 64, "n_groups": 1, "state_size": 128}, 5),
    "lfm2": (ATTENTION | {"layer_types": ["conv"] * 12}, 5),
    "qwen3_next": (ATTENTION | EXPERTS | DELTA | {"mlp_only_layers": [], "decoder_sparse_step": 1}, 9),
}


@cache
def compiled(model, depth):
    config = golden_config(model) | MODELS[model][0] | {"num_hidden_layers": depth}
    return planned(lift(bundled_program(model), config, 256).graphs, cache="f16")


@pytest.mark.parametrize("model", MODELS)
def test_the_waves_of_a_layer(model):
    shallow, deep = (len(compiled(model, depth).plan.steps["decode"].waves) for depth in (4, 12))
    assert deep - shallow <= 8 * MODELS[model][1]


@pytest.mark.parametrize("model", MODELS)
def test_neither_memory_nor_source_grows(model):
    shallow, deep = compiled(model, 4), compiled(model, 12)
    assert deep.plan.steps["decode"].row_bytes == shallow.plan.steps["decode"].row_bytes
    assert emit(deep.codes) == emit(shallow.codes)
