"""Documents as the language server gets them: bundled programs, half typed or damaged, with questions anywhere."""

import json
from threading import Event

from goldens import golden_config

from lanec.base.errors import Error
from lanec.lang.sources import BUNDLED
from lanec.tools.lsp import queries
from lanec.tools.lsp.analysis import analyse
from lanec.tools.lsp.project import Project
from lanec.tools.lsp.text import normalised

MODELS = ["llama", "gpt2", "mamba", "granitemoe"]
LAYERS = ["nn", "recurrent", "experts", "prefill"]
TYPED = [*"{}()[]\"'#.,:=\n\r\f\t\0 ", "\r\n", "😀", "\ud800", "\ufeff", "\u2028", "config.", 'config["', "...", "x = "]
TYPED += [
    "fn f(",
    "layer ",
    "step s(t[T]) {",
    "for i in ",
    "if x {",
    "} else {",
    "return ",
    "tensor t[",
    " init ",
    " := ",
]
TYPED += ['\nuse "', '\nuse "main.step"\n', '\nuse "other.step"\n', '\nuse "{1}"\n', '\nuse ""\n', '\nuse "../"\n']
TYPED += ["\nreplace fn silu(x) {}\n", 'instance "i" {', "(" * 70, "a" * 1200, "1e999", "\n# config: "]
TYPED += ["\n# config: {}\n", "\n# config: .\n", "\n# config: other.step\n", '\n# config: {"hidden_size": [{}]}\n']
CONFIGS = [b"{", b"[]", b"{}", b"\xff\xfe", b'{"hidden_size": "wide", "max_position_embeddings": 1e999}']


def typed(random, text):
    for _ in range(random.choice([0, 1, 1, 1, 2, 5])):
        at, lines = random.randint(0, len(text)), text.split("\n")
        a, b = (random.randrange(len(lines)) for _ in range(2))
        lines[a], lines[b] = lines[b], lines[a]
        text = random.choice(
            [
                text[:at] + random.choice(TYPED) + text[at:],
                text + random.choice(TYPED),
                text[:at] + text[at + random.randint(1, 12) :],
                text[:at] + "\n" + text[at:].partition("\n")[2],
                text[:at],
                "\n".join(lines),
            ]
        )
    return normalised(text)


def check(span, text):
    lines = text.split("\n")
    assert 1 <= span.line <= len(lines) and 1 <= span.column <= len(lines[span.line - 1]) + 1, span
    assert lines[span.line - 1].encode(errors="replace").startswith(span.text.rstrip().encode(errors="replace")), span


def case(random, scratch):
    model, main, other = random.choice(MODELS), scratch.resolve() / "main.step", scratch.resolve() / "other.step"
    texts = {main: typed(random, (BUNDLED / f"{random.choice([model, model, *LAYERS])}.step").read_text())}
    texts[other] = typed(random, 'use "main.step"\nstep s(n) { return silu(n) }\n')
    for path in texts:
        path.write_text("")
    if random.random() < 0.8:
        config = json.dumps(golden_config(model)).encode() if random.random() < 0.8 else random.choice(CONFIGS)
        (scratch / "config.json").write_bytes(config)
    path, project = random.choice([main, main, other]), Project(texts)
    try:
        analysis, lines = analyse(project, path, Event()), texts[path].split("\n")
    except Error as error:
        raise AssertionError("an error must become a diagnostic") from error
    for problem in analysis.problems:
        assert problem.message
        check(problem.span, texts[path])
    for _ in range(20):
        line = random.randrange(len(lines))
        place = (line + 1, random.randint(1, len(lines[line]) + 1))
        queries.hover(project, path, place, analysis)
        check(queries.completions(project, path, place, analysis)[0], texts[path])
        if found := queries.definition(project, path, place):
            assert found[0].exists()
