"""Changes each key that llama.cpp reads from each golden GGUF, and adds and drops tensors. lanec must match or refuse.

    python tests/programs/sweep_gguf.py PATH/TO/llama.cpp FOLDER/OF/libllama [case ...]

Needs a C++ compiler. It prints each fault, and rewrites sweep_gguf.jsonl for the cases that have none. test_sweep.py
holds lanec to that record.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

sys.path.append(str(Path(__file__).parents[1] / "support"))
import swept
from goldens import GGUFS
from swept import ABSENT, EMBEDDER_GGUFS, GGUF_RECORD, TOKENS

import lanec

ROPE, EPSILON = "{arch}.rope.scaling.", "{arch}.attention.layer_norm_rms_epsilon"
RATIOS = "{arch}.attention.compress_ratios"
YARN = {ROPE + "type": "yarn", ROPE + "factor": 2.0, ROPE + "original_context_length": 32}
# Where llama.cpp departs from the original model, lanec does not follow it. These changes keep clear of such places.
CLEAR = {
    "deepseek_v3": {"{arch}.expert_gating_func": 2, EPSILON: 1e-6},
    "glm4_moe_lite": {"{arch}.expert_gating_func": 2, EPSILON: 1e-6},
    "kimi_linear": {EPSILON: 1e-6},
    "deepseek_v32": {"{arch}.expert_gating_func": 2, EPSILON: 1e-6},
    "qwen4_exp": {EPSILON: 1e-6, RATIOS: [0, 4], "{arch}.attention.indexer.top_k": 4, "{arch}.ple.image_token_id": 5},
    "gpt_oss": {ROPE + "yarn_truncate": True},
    "phi3": {"{arch}.attention.sliding_window": 0},
    # It leaves still the frequencies that lie past their axis's section.
    **{case: {"{arch}.rope.dimension_sections": [2, 2, 2, 0]} for case in ("qwen3_vl", "qwen3_vl_moe")},
    "phi3_long": {ROPE + "original_context_length": 512},  # it chooses LongRoPE's factors by the context
    "bamba": {"blk.1.attn_q.weight": 0},  # it pairs other features for RoPE
    "qwen": {EPSILON: 0.01},  # which its converter leaves out
    "qwen3_5_joined": {EPSILON: 1e-6, "{arch}.rope.dimension_sections": [2, 1, 1, 0]},  # to fit so small a head
}
DEPARTURES = {
    "embedding_gemma": "dense_3.weight",  # without it, it gives only a part of the wider vector
    **dict.fromkeys(["modernbert", "modernbert_scores"], "_epsilon"),  # it takes a key that the model does not read
    "deepseek_v3": r"layer_norm_rms_epsilon|expert_gating_func.: .\(absent|yarn_log_multiplier.: (0\.0|.\(absent)",
    "glm4_moe_lite": r'layer_norm_rms_epsilon|expert_gating_func.: .\(absent|"yarn"(?!.*yarn_log_multiplier)',
    "kimi_linear": "layer_norm_rms_epsilon",
    # Five layers magnify the rounding in its table for GELU.
    "gemma4": r"final_logit_softcapping.: ..absent|rms_epsilon.: 0\.0}|freq_base_swa.: 60",
    **dict.fromkeys(["qwen3_vl", "qwen3_vl_moe"], "dimension_sections"),
    **dict.fromkeys(["gemma4_text", "gemma4_unified"], "final_logit_softcapping.: ..absent"),  # it takes 30
    # It takes a beta of 0 as it stands, and turns round a YaRN ramp that ends before it starts.
    **dict.fromkeys(["ministral3", "mistral3"], r"yarn_beta_\w+.: 0\.0|yarn_beta_slow.: 2|context_length.: 2}"),
    "deepseek_v32": "layer_norm_rms_epsilon|yarn_log_multiplier",  # it scales the scores as if that were 0.1
    # It attends to every token where a layer has no ratio, and does not rotate the features of RoPE's fourth section.
    "qwen4_exp": "layer_norm_rms_epsilon|compress_ratios|dimension_sections",
    "gpt_oss": 'scaling.type": "none"',  # it goes on scaling the layers that have a window
    "qwen3_5_joined": "layer_norm_rms_epsilon",  # it takes that for the delta rule's queries and keys too
    "phi3": "sliding_window",
    "phi3_long": "sliding_window|original_context_length",
}
SAMPLES = {
    ROPE + "type": ["none", "linear", "yarn", "longrope"],
    "{arch}.rope.section_order": ["tyxz", "zyxt"],
    "{arch}.attention.sliding_window_pattern": [0, 1, 3, [False, True] * 3, [False, True]],
    "{arch}.classifier.activation": ["tanh", "silu", "gelu"],
    "{arch}.hidden_activation": ["silu", "relu"],
}
ANY = [0, 1, 2, 4, 0.0, 0.5, 2.0, True, False]


class LlamaCpp:
    def __init__(self, source, library, scratch):
        self.program, self.process = scratch / "llama_logits", None
        flags = [f"-I{source}/include", f"-I{source}/ggml/include", f"-L{library}", f"-Wl,-rpath,{library}", "-lllama"]
        subprocess.run(
            ["c++", "-w", Path(__file__).with_name("llama_logits.cpp"), "-o", self.program, *flags], check=True
        )
        names = re.findall(r'\{ LLM_KV_\w+,\s+"%s(\.[\w.]+)"', (source / "src" / "llama-arch.cpp").read_text())
        self.keys = ["{arch}" + name for name in names]

    def logits(self, path, task="logits"):
        """None if it does not take the file. Some files make it abort."""
        if self.process is None:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
            self.process = subprocess.Popen([self.program], text=True, env={"GGML_NO_BACKTRACE": "1"}, **pipes)
        print(task, path, *TOKENS, file=self.process.stdin, flush=True)
        if not (line := self.process.stdout.readline()):
            self.process.wait()
            self.process = None
        logits = np.array(line.split(), np.float32)
        return logits if logits.size and np.isfinite(logits).all() else None


def values_for(key, value):
    if key in SAMPLES or value is None:
        return SAMPLES.get(key, ANY)
    if isinstance(value, list):
        return [value[::-1]]
    return (
        [not value] if isinstance(value, bool) else [value * 2, type(value)(value / 2), 0 * value, *[4] * (not value)]
    )


def tensor_trials(tensors):
    yield from ({name: ABSENT} for name in tensors if not re.match(r"blk\.[2-9]", name))
    for name, values in tensors.items():
        module = name.removesuffix(".weight")
        if module != name and not re.match(r"blk\.[2-9]", name):
            for ending, shape in {"bias": values.shape[:-1] or values.shape, "scale": [1], "input_scale": [1]}.items():
                yield {f"{module}.{ending}": list(values.shape[:1] if values.ndim == 3 and ending != "bias" else shape)}
    yield {"blk.0.attn_k.k_scale": [1], "blk.0.attn_v.v_scale": [1]}
    yield {"output.weight": list(tensors["token_embd.weight"].shape)}
    for pairs in (3, 4, 6, 8):
        yield {"rope_freqs.weight": [pairs]}
        yield {"rope_factors_long.weight": [pairs], "rope_factors_short.weight": [pairs], ROPE + "type": "longrope"}


def sweep(case, llama, path):
    """The rows for the record, and the faults."""
    architecture, keys, tensors = swept.gguf_parts(case)
    clear, rows, faults, counts = CLEAR.get(case, {}), {}, [], {"matched": 0, "refused": 0}

    def theirs(changes):
        task = "logits" if case not in EMBEDDER_GGUFS else "rank" if case.endswith("_scores") else "embed"
        found = llama.logits(swept.gguf_with(path, case, clear | changes), task)
        if found is None or task == "logits" or case == "qwen3_scores":  # whose score is a probability already
            return found
        return found / np.linalg.norm(found) if task == "embed" else 1 / (1 + np.exp(-found))

    def trial(changes, base, is_junk=False):
        expected, label = theirs(changes), json.dumps(changes)[:150]
        try:
            ours = swept.our_result(case, path)[-1]
        except lanec.Error as error:
            ours, refusal = None, error.diagnostic.message
        if expected is None or re.search(DEPARTURES.get(case, "^$"), json.dumps(changes)):
            return
        counts["refused" if ours is None else "matched"] += 1
        if ours is None:
            print(f"  refused: {label}: {refusal}"[:220], file=sys.stderr)
            if is_junk:
                faults.append(f"{label}: {refusal}")
        elif (difference := np.abs(ours - expected).max()) > swept.gguf_tolerance(case):
            faults.append(f"{label}: differs by {difference:.2g}")
        if not np.array_equal(expected, base) and not is_junk:
            kind = re.sub(r"blk\.\d+\.\w+", "", " ".join(changes))  # one bias or scale stands for the rest
            rows.setdefault(kind, [clear | changes, None if ours is None else swept.sample(expected)])

    if (usual := theirs({})) is None:
        print(f"{case}: llama.cpp does not take this file")
        return [], faults
    trial({}, usual, is_junk=True)
    if faults:
        return [], faults
    read = [key for key in llama.keys if key in SAMPLES or theirs({key: "?"}) is None]  # it checks each key's type
    for key in read:
        value = keys.get(key.format(arch=architecture), [None])[0]
        for each in [*values_for(key, value), *[ABSENT] * (value is not None)]:
            if theirs({key: each}) is not None:
                trial({key: each}, usual)
    unread = [key for key in llama.keys if key not in read and key.format(arch=architecture) not in keys]
    if theirs(YARN) is not None:
        trial(YARN, usual)
        for key in ("attn_factor", "yarn_attn_factor", "yarn_ext_factor", "yarn_log_multiplier"):
            trial(YARN | {ROPE + key: 0.75}, usual)
    for changes in tensor_trials(tensors):
        trial(changes, usual)
    trial({key: 3 for key in unread if ".rope.scal" not in key}, usual, is_junk=True)
    print(f"{case}: {counts['matched']} matched, {counts['refused']} refused", flush=True)
    return rows.values(), faults


if __name__ == "__main__":
    source, library, *cases = sys.argv[1:]
    failed = False
    with tempfile.TemporaryDirectory() as scratch:
        llama = LlamaCpp(Path(source), Path(library), Path(scratch))
        embedders = sorted(EMBEDDER_GGUFS.keys() - {"distilbert_scores"})  # llama.cpp has tanh for that one's ReLU
        for case in cases or [*GGUFS, *embedders]:
            rows, faults = sweep(case, llama, Path(scratch, "trial.gguf"))
            for fault in faults:
                print(f"  FAULT: {fault}", flush=True)
            if not faults:
                swept.write_record(GGUF_RECORD, case, rows)
            failed |= bool(faults)
    sys.exit(int(failed))
