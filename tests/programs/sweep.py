"""Changes each key of each golden's config in turn, and leaves each out. lanec must match transformers or refuse.

    python tests/programs/sweep.py [case ...]

Needs the `verify` extra. A case is any golden, so a new program is swept once it has one. It prints each fault, and
rewrites sweep.jsonl for the cases that have none. That record has a trial for each key that moves transformers' result,
and test_sweep.py holds lanec to it.
"""

import copy
import dataclasses
import inspect
import json
import re
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import torch
import transformers
from make_goldens import TOWER, reference_logits
from make_vision_goldens import image_processor
from PIL import Image
from transformers.activations import ACT2CLS
from transformers.modeling_rope_utils import RopeParameters

sys.path.append(str(Path(__file__).parents[1] / "support"))
import swept
from swept import ABSENT, CHECKPOINTS, RECORD, TOKENS

import lanec
from lanec.lang.sources import BUNDLED

TOLERANCE = 1e-4
PLAIN = {"attn_implementation": "eager", "experts_implementation": "eager"}  # the others may leave out soft caps
MOST_WEIGHTS = 1_000_000  # a size that is left out can make a model too large to build
TRAINED = {"factor": 2.0, "original_max_position_embeddings": 32}
SCALINGS = [
    {},
    {"rope_theta": 30.0},
    {"type": "linear", "factor": 3.0},
    {"rope_type": "dynamic", "factor": 3.0},
    {"rope_type": "proportional", "partial_rotary_factor": 0.5},
    {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0} | TRAINED,
    {"rope_type": "yarn", "truncate": False, "mscale": 2.0, "mscale_all_dim": 0.5} | TRAINED,
]
LAYER_KINDS = ["full_attention", "sliding_attention", "linear_attention", "conv", "attention", "mamba"]
# The values to try for keys whose own value does not suggest another, by the end of their names.
SAMPLES = {
    "rope_scaling|rope_parameters": SCALINGS,
    "full_attention|sliding_attention": SCALINGS[:3] + SCALINGS[-1:],
    r"rope_type|\.type": ["default", "linear", "dynamic", "yarn", "llama3", "longrope", "su"],
    "hidden_act|activation|activation_function|act_fn": ["relu", "gelu_new", "relu2"],
    "feed_forward_proj": ["gelu", "gated-relu", "gated-silu", "gated-gelu", "gated-gelu_new", "gated-swish"],
    "partial_rotary_factor": [0.5, 1.0],
    "(short|long)_factor": [[1.5, 2.0, 3.0], [1.5, 2.0, 3.0, 4.0] * 2],
    "_layers_?|_indices|_idxs|_indexes": [[0], [1]],
    "mrope_section": [[1, 2, 1], [1, 1, 1]],
    "time_step_limit": [[0.3, 0.9], [0.0, 0.5]],
    "per_layer_config": [{"0": {"rms_norm_eps": 0.5}}, {"1": {"head_dim": 16, "num_key_value_heads": 1}}],
    "use_bidirectional_attention": ["all", "vision", True, False],
    "quantization_config": [{"quant_method": "bitnet", "linear_class": "autobitlinear", "quantization_mode": "online"}],
    "id2label": [{"0": "a", "1": "b", "2": "c"}],
    "position_embedding_type": ["relative_key"],
    "classifier_pooling": ["cls", "mean"],
    "dtype": ["bfloat16"],
    "_eps|_epsilon": [0.05],
    "theta|base_freq": [30.0],
    "original_max_position_embeddings": [16],
    "factor|mscale|mscale_all_dim|beta_fast|beta_slow": [0.5, 3.0],
}
ANY = [True, False, 4]
# transformers passes over these, but a model's own code or vLLM reads them, so they may be refused.
READ_ELSEWHERE = {
    *("dual_chunk_attention_config", "scoring_func", "topk_method", "moe_layer_freq", "rms_norm", "attn_output_gate"),
    *("deepstack_visual_indexes", "position_embedding_type", "sliding_window", "per_layer_config", "is_causal"),
    *("first_k_dense_replace", "mla_use_nope", "moe_router_activation_func", "num_hidden_layers"),
    *("activation_function", "prenorm", "causal", "is_decoder"),
    *("rotary_emb_fraction", "rotary_emb_interleaved", "rotary_emb_scale_base"),
}
NOT_SWEPT = {
    *("model_type", "architectures", "text_config", "vision_config", "audio_config"),  # test_accounting.py has these
    *("layout", "from_gguf", "rope_freq_factors", "rope_gain_factor", "pooling", "preprocessor", "max_image_tokens"),
    *("sentence_transformers", "sbert_ce_default_activation_function"),
}


class Reference:
    """transformers' side of one case."""

    def __init__(self, case):
        self.case, config = case, swept.config_of(case)
        self.kind = transformers.AutoModelForCausalLM
        if "text_config" in config:
            self.kind = transformers.AutoModelForImageTextToText
        elif config["model_type"] in ("t5", "whisper"):
            self.kind = transformers.AutoModelForSeq2SeqLM if "t5" in case else transformers.AutoModelForSpeechSeq2Seq
        elif swept.is_encoder(case):
            scores = "ForSequenceClassification" in str(config.get("architectures"))
            self.kind = transformers.AutoModelForSequenceClassification if scores else transformers.AutoModel

    def load(self, folder, dtype=torch.float32):
        """The model, and whether it has weights that the checkpoint lacks."""
        model, report = self.kind.from_pretrained(folder, dtype=dtype, output_loading_info=True, **PLAIN)
        return model, any(self.case.endswith("_vision") or not TOWER.search(name) for name in report["missing_keys"])

    def shapes(self, folder):
        with torch.device("meta"):
            model = self.build(folder)
        return {name: weight.shape for name, weight in model.named_parameters()}

    def build(self, folder):
        """Without its weights. That is much quicker than loading it."""
        with transformers.initialization.no_init_weights():
            config = transformers.AutoConfig.from_pretrained(folder)
            model = self.kind.from_config(config, dtype=torch.float32, **PLAIN)
        model.tie_weights()
        return model.eval()

    def write_weights(self, folder, target):
        """New weights, of the shapes that the folder's config gives."""
        model = self.build(folder)
        for name, weight in model.state_dict().items():
            weight.copy_(0.1 * torch.randn(weight.shape) + (weight.ndim == 1 and name.endswith("weight")))
        model.save_pretrained(target)
        return target / "model.safetensors"

    def result(self, model):
        tokens, config = torch.tensor([TOKENS]), model.config
        if swept.is_encoder(self.case):
            output = model(tokens, return_dict=True)
            if "logits" not in output:
                return output.last_hidden_state[0].numpy()
            return (output.logits[0].sigmoid() if config.num_labels == 1 else output.logits[0]).numpy()
        if "dynamic" in str(getattr(config, "rope_parameters", "")) and config.max_position_embeddings < len(TOKENS):
            return reference_logits(model, tokens[0], one_by_one=True).numpy()  # which is how lanec defines it
        inputs = {"input_ids": tokens}
        if config.model_type == "t5":
            inputs = {"input_ids": tokens.flip(1), "decoder_input_ids": tokens}
        elif config.model_type == "whisper":
            extractor = transformers.WhisperFeatureExtractor.from_pretrained(CHECKPOINTS[self.case])
            inputs = dict(extractor(swept.SOUND, sampling_rate=16000, return_tensors="pt"), decoder_input_ids=tokens)
        elif self.case.endswith("_vision"):
            inputs = self.image_inputs(config)
        inputs = {name: x.to(model.dtype) if x.is_floating_point() else x for name, x in inputs.items()}
        logits = model(**inputs, use_cache=False, return_dict=True).logits[0].numpy()
        return logits[-1] if self.case.endswith("_vision") else logits

    def image_inputs(self, config):
        settings = json.loads((CHECKPOINTS[self.case] / "preprocessor_config.json").read_text())
        processor, cells = image_processor(config, settings | {"do_resize": False}), swept.cells_of(config.to_dict())
        if config.model_type == "gemma3":
            side = config.vision_config.image_size // cells[0]
        else:
            side = processor.patch_size * (
                getattr(processor, "merge_size", 0) or getattr(processor, "pooling_kernel_size", 1)
            )
        pixels = processor([Image.fromarray(swept.image(side, cells))], return_tensors="pt")
        tokens = torch.tensor([swept.image_prompt(config.image_token_id, cells)])
        inputs = {name: x for name, x in pixels.items() if not name.startswith("num_")} | {"input_ids": tokens}
        kinds = "token_type_ids" if config.model_type == "gemma3" else "mm_token_type_ids"
        return inputs | {kinds: (tokens == config.image_token_id).int()}


def keys_of_transformers(config, model):
    """The class's fields and aliases, and the keys that its code or the model's asks for by name."""
    kind, modules = type(config), (type(config), type(model), transformers.masking_utils)
    code = "".join(inspect.getsource(inspect.getmodule(each)) for each in modules)
    asked = re.findall(r"(?:kwargs\.(?:pop|get|setdefault)\(|[gs]etattr\((?:self\.)?config, )\"(\w+)\"", code)
    derived = re.findall(r"self\.(\w+) = ", inspect.getsource(kind))
    legacy = ["torch_dtype", "num_labels", "per_layer_config", "quantization_config"]
    if hasattr(config, "rope_parameters"):
        legacy += ["rope_scaling", "rope_theta", "partial_rotary_factor", "original_max_position_embeddings"]
    names = [field.name for field in dataclasses.fields(kind)] + [*kind.attribute_map, *kind.attribute_map.values()]
    return {key for key in names + asked + derived + legacy if not key.startswith("_")}


def keys_of_lanec(program):
    """Those that a program's files read, from any part of the config."""
    text = program.read_text()
    keys = re.findall(r"(?:config|settings|vision)\.(\w+)", text) + re.findall(r'"(\w+)" (?:not )?in \w', text)
    return set(keys).union(*(keys_of_lanec(BUNDLED / used) for used in re.findall(r'^use "(.+)"', text, re.MULTILINE)))


def values_for(dotted, value, depth):
    if dotted.endswith("layer_types"):
        return [[kind] * depth for kind in LAYER_KINDS] + ([value[::-1]] if isinstance(value, list) else [])
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, int):
        return [value * 2, value // 2] if value > 1 else [1 - value, 2]
    if isinstance(value, float) and not dotted.endswith(("partial_rotary_factor", "_eps", "_epsilon")):
        return [value / 2 + 0.125]
    listed = next((values for ending, values in SAMPLES.items() if re.search(f"(?:{ending})$", dotted)), None)
    return listed or (["other"] if isinstance(value, str) else ANY)


def trials(given, config, model, ours, is_first, has_images):
    """Each dotted key, whether transformers knows it, and a value. A type's later cases vary only their own keys.

    So does a case with images in its language model's part, and one without in its tower's.
    """
    parts = [("", given, config)]
    parts += [(f"{name}.", given[name], getattr(config, name)) for name in config.sub_configs if given.get(name)]
    depth = config.get_text_config().num_hidden_layers
    for prefix, part, settled in parts:
        theirs = keys_of_transformers(settled, model)
        is_text = settled is config.get_text_config()
        is_whole = is_first and not (prefix and is_text == has_images)
        keys = (set(part) if not is_whole else theirs | ours if is_text else theirs) - NOT_SWEPT
        settled.allow_global_per_layer_attribute_access = True
        entries = [(prefix + key, key in theirs, key in part, getattr(settled, key, None)) for key in sorted(keys)]
        ropes = [(prefix + key, part[key]) for key in ("rope_scaling", "rope_parameters") if part.get(key)]
        settled.allow_global_per_layer_attribute_access = False
        for path, rope in ropes:
            if nested := [(f"{path}.{key}", inner) for key, inner in rope.items() if isinstance(inner, dict)]:
                ropes += nested
                entries += [(inner, True, True, None) for inner, _ in nested]
            else:
                keys = sorted({*RopeParameters.__annotations__, "type", *rope})
                entries += [(f"{path}.{key}", True, key in rope, rope.get(key)) for key in keys]
        for dotted, known, present, value in entries:
            values = values_for(dotted, value, depth)
            if is_first and dotted == "hidden_act" and config.model_type == "llama":
                values = list(ACT2CLS)
            for each in [*values, *[None] * known, *[ABSENT] * present]:
                yield dotted, known, each


class Sweep:
    def __init__(self, case, scratch):
        self.case, self.scratch, self.reference = case, scratch, Reference(case)
        self.given, self.faults, self.counts = swept.config_of(case), [], {"matched": 0, "refused": 0}
        self.rows, self.junk = {}, {}

    def run(self, is_first):
        folder = swept.folder_with(self.scratch / "trial", self.given, self.case)
        self.model, self.shapes = self.reference.load(folder)[0], self.reference.shapes(folder)
        self.usual = self.reference.result(self.model)
        ours = keys_of_lanec(swept.lane_for(self.case, folder).model.program)
        self.layouts()
        ours = set() if self.case.endswith("_vision") else ours  # the text program's case has them
        for key, known, value in trials(
            self.given, self.model.config, self.model, ours, is_first, self.case.endswith("_vision")
        ):
            self.trial(key, known, value)
        return [*self.rows.values(), *[[self.junk, swept.sample(self.usual)]] * is_first]

    def layouts(self):
        """As `save_pretrained` writes it, config and all, in both of its layouts."""
        for original in (True, False):
            folder, label = self.scratch / f"saved-{original}", f"saved with save_original_format={original}"
            copy.deepcopy(self.model).save_pretrained(folder, save_original_format=original)
            saved = json.loads((folder / "config.json").read_text())
            trial = swept.folder_with(self.scratch / "trial", saved, self.case, folder / "model.safetensors")
            if refusal := self.compare(label, trial, self.usual):
                self.faults.append(f"{label}: {refusal}")

    def trial(self, key, known, value):
        label, config = f"{key} = {json.dumps(value)}", swept.changed(self.given, {key: value})
        folder = swept.folder_with(self.scratch / "trial", config, self.case)
        try:
            shapes = self.reference.shapes(folder)
        except Exception:  # transformers does not take this config
            shapes = None
        if shapes is None or sum(shape.numel() for shape in shapes.values()) > MOST_WEIGHTS:
            self.compare(label, folder, None)
            return
        theirs, missing = self.their_result(folder, is_alike=shapes == self.shapes and "quantization" not in key)
        is_usual = theirs is not None and np.array_equal(theirs, self.usual)
        missing = missing and not is_usual
        refusal = self.compare(label, folder, None if missing else theirs)
        if missing and not refusal:
            self.faults.append(f"{label}: runs, though transformers finds weights missing")
        if is_usual and not known and key.rpartition(".")[2] not in READ_ELSEWHERE:
            self.junk.setdefault(key, value)
            if refusal:
                self.faults.append(f"{label}: refuses a key that nothing reads: {refusal}")
        if theirs is not None and not is_usual:
            self.rows.setdefault((key, value == ABSENT), [{key: value}, None if refusal else swept.sample(theirs)])
        if shapes != self.shapes:
            weights = self.reference.write_weights(folder, self.scratch / "new")
            folder = swept.folder_with(folder, config, self.case, weights)
            self.compare(f"{label}, with weights to fit", folder, self.their_result(folder)[0])

    def their_result(self, folder, is_alike=False):
        """None if it has none; and whether it finds weights missing."""
        try:
            model, missing = (self.reference.build(folder), False) if is_alike else self.reference.load(folder)
            if is_alike:
                model.load_state_dict(self.model.state_dict(), assign=True)
            result = self.reference.result(model)
        except Exception:  # it has no common base for its errors
            return None, False
        return result if np.isfinite(result).all() else None, missing

    def compare(self, label, folder, theirs):
        """The reason for our refusal, if we refuse. Without their result, only a crash of ours is a fault."""
        try:
            ours = swept.lane_for(self.case, folder) if theirs is None else swept.our_result(self.case, folder)
        except lanec.Error as error:
            if theirs is not None:
                self.counts["refused"] += 1
                print(f"  refused: {self.case}: {label}: {error.diagnostic.message}"[:200], file=sys.stderr)
            return error.diagnostic.message
        if theirs is not None:
            if distance(ours, theirs) > TOLERANCE:  # where the logits are large, its own rounding may be the cause
                theirs = self.reference.result(self.reference.load(folder, torch.float64)[0])
            if (difference := distance(ours, theirs)) <= TOLERANCE:
                self.counts["matched"] += 1
            else:
                self.faults.append(f"{label}: differs by {difference:.2g}")
        return None


def distance(ours, theirs):
    return np.abs(ours - theirs).max() if ours.shape == theirs.shape else np.inf


def main(cases):
    first = {}
    for case in CHECKPOINTS:
        kind = case.endswith("_vision"), case.endswith("_scores"), swept.is_encoder(case)
        first.setdefault((swept.config_of(case)["model_type"], *kind), case)
    faults = 0
    for case in cases or CHECKPOINTS:
        torch.manual_seed(0)
        with tempfile.TemporaryDirectory() as scratch:
            sweep = Sweep(case, Path(scratch))
            rows = sweep.run(case in first.values())
        print(f"{case}: {sweep.counts['matched']} matched, {sweep.counts['refused']} refused", flush=True)
        for fault in sweep.faults:
            print(f"  FAULT: {fault}", flush=True)
        faults += len(sweep.faults)
        if not sweep.faults:
            swept.write_record(RECORD, case, rows)
    return int(faults > 0)


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    torch.set_num_threads(1)
    torch.compiler.set_stance("force_eager")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    sys.exit(main(sys.argv[1:]))
