"""The time that a compile spends in Python for each layer, at two depths: lifting, the passes, the plan and the C."""

import json
import sys
import time
from statistics import median

from .common import Record, options, positive, run, save_result
from .tables import Results, method, table

SHAPE = {
    "model_type": "llama",
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "vocab_size": 49152,
    "rms_norm_eps": 1e-5,
    "rope_theta": 100000,
}


def measure(layers: int) -> Record:
    from lanec.codegen.cpu.emit import emit
    from lanec.ir.job import Job
    from lanec.ir.pipeline import compile_steps
    from lanec.ir.target import find_target
    from lanec.lang.lifter import lift
    from lanec.lang.sources import bundled_program

    start = time.process_time()
    graphs = lift(bundled_program("llama"), SHAPE | {"num_hidden_layers": layers}, 4096).graphs
    compiled = compile_steps(graphs, "f16", Job(find_target("cpu")))
    source = emit(compiled.codes)
    return {
        "ms_a_layer": 1000 * (time.process_time() - start) / layers,
        "source_bytes": len(source),
        "row_bytes": compiled.plan.steps["decode"].row_bytes[0],
    }


def in_a_new_process(layers: int) -> Record:
    """The scheduler remembers its results, so each trial starts afresh."""
    program = f"import json; from bench.compile_time import measure; print(json.dumps(measure({layers})))"
    return json.loads(run(sys.executable, "-c", program).stdout)


def compile_time_table(results: Results) -> str:
    records = list(results.get("compile_time", {}).values())
    rows = [
        [f"{r['layers']}", f"{r['ms_a_layer']:.1f}", f"{r['source_bytes']:,}", f"{r['row_bytes']:,}"] for r in records
    ]
    note = f"Llama layers of SmolLM2's size. The time includes building the parser. {method(records)}"
    return table(["Layers", "ms in Python for each", "Bytes of C", "Bytes of activations for a row"], rows, note)


def main() -> None:
    parser = options(__doc__, trials=3)
    parser.add_argument("depths", nargs="*", type=positive, default=[30, 300], help="default: %(default)s")
    parser.add_argument("--no-save", action="store_true", help="only print the figures")
    arguments = parser.parse_args()
    for layers in arguments.depths:
        trials = [in_a_new_process(layers) for _ in range(arguments.trials)]
        record = trials[0] | {"ms_a_layer": median(trial["ms_a_layer"] for trial in trials), "trials": arguments.trials}
        print(f"{layers} layers: {record['ms_a_layer']:.1f} ms a layer", flush=True)
        if not arguments.no_save:
            save_result("compile_time", str(layers), record | {"layers": layers}, 1)


if __name__ == "__main__":
    main()
