"""Plans without a C compiler, and what can be checked by reading them."""

from dataclasses import replace
from itertools import combinations

from lanec.ir.job import Job
from lanec.ir.kernels.code import AttentionCode, StagesCode
from lanec.ir.kernels.expr import loads
from lanec.ir.kernels.storage import element_size
from lanec.ir.pipeline import compile_steps
from lanec.ir.target import find_target
from lanec.lang.lifter import lift


def lifted(folder, text, context=64, config=None):
    path = folder / "planned.step"
    path.write_text(text, encoding="utf-8")
    return lift(path, config or {}, context).graphs


def job_for(without=(), **capabilities):
    return Job(replace(find_target("cpu"), **capabilities), frozenset(without))


def planned(graphs, job=None, cache="f32"):
    compiled = compile_steps(graphs, cache, job or job_for())
    assert_no_overlap(compiled)
    return compiled


def blocks_of(code):
    if isinstance(code, StagesCode):
        blocks = [code.block]
    elif isinstance(code, AttentionCode):
        blocks = [code.extent, code.query, code.keys.block, code.values.block, code.score, code.result]
    else:
        blocks = [code.vector, code.ids, *(section.epilogue for section in code.sections)]
    return [block for block in blocks if block]


def _touched(launch, code):
    """(memory, first byte, end, whether it is written) for each access of a launch."""
    touched = set()
    for block in blocks_of(code):
        for nest in block.nests:
            for load in (nest.out, *loads(nest)):
                buffer = block.buffers[load.slot]
                if buffer.space in ("activation", "state", "page"):
                    start = launch.args[buffer.number]
                    size = (buffer.slab.size if buffer.slab else buffer.stride) * element_size(buffer.element)
                    space = "read-only" if buffer.slab and buffer.slab.read_only else buffer.space
                    touched.add(((space, buffer.domain), start, start + size, load is nest.out))
    return touched


def assert_no_overlap(compiled):
    """No kernel writes memory that another of its wave touches, and activations stay inside their arenas."""
    for step in compiled.plan.steps.values():
        for wave in step.waves:
            touched = [_touched(launch, compiled.codes[launch.code]) for launch in wave]
            for (space, domain), _, end, _ in set().union(*touched):
                assert space != "activation" or end <= step.row_bytes[domain]
            for ones, others in combinations(touched, 2):
                for memory, start, end, written in ones:
                    for other, other_start, other_end, other_written in others:
                        apart = memory != other or end <= other_start or other_end <= start
                        assert apart or not (written or other_written), [launch.label for launch in wave]


def waves_of(compiled, step):
    """Each wave as text, with `|` between its kernels."""
    return [" | ".join(sorted(launch.label for launch in wave)) for wave in compiled.plan.steps[step].waves]


def noted(job, stage, outcome):
    return " ".join(note.text for note in job.notes if (note.stage, note.outcome) == (stage, outcome))
