"""`lanec lsp` as a process, through pytest-lsp's client with VS Code's capabilities."""

import asyncio
import itertools
import json
import sys

import pytest
from goldens import FOLDER

from lanec.lang.sources import BUNDLED, PRELUDE

pytest_lsp = pytest.importorskip("pytest_lsp", reason="the dev group is not installed")
t = pytest.importorskip("lsprotocol.types")
pytestmark = pytest.mark.asyncio(loop_scope="module")

LAYERS = """use "nn.step"

# A moving average.
layer smooth(name, x,
             rate = 0.1) {
  tensor average[x.shape[-1]]
  average := (1 - rate) * average + rate * x
  return x + average
}
"""
MODEL = """use "layers.step"
D = config.hidden_size
tensor embed[config.vocab_size, D]

step decode(token, pos) {
  x = embed[token]
  for i in range(2) {
    x = smooth("layers.{i}", silu(x))
  }
  wide = linear("up", x, 3 * D)
  return linear("down", wide, 5)
}
"""
VERSIONS = itertools.count()


@pytest_lsp.fixture(
    config=pytest_lsp.ClientServerConfig(server_command=[sys.executable, "-m", "lanec", "lsp"]),
    scope="module",
    loop_scope="module",
)
async def client(lsp_client: pytest_lsp.LanguageClient, tmp_path_factory):
    root = tmp_path_factory.mktemp("root")
    (root / "set.json").write_text('{"from_the_setting": 7}')
    capabilities, options = pytest_lsp.client_capabilities("visual-studio-code"), {"config": "set.json"}
    await lsp_client.initialize_session(
        t.InitializeParams(capabilities, root_uri=root.as_uri(), initialization_options=options)
    )
    yield
    await lsp_client.shutdown_session()


class Buffer:
    def __init__(self, client, uri, text):
        self.client, self.uri, self.text = client, uri, text
        client.diagnostics.pop(uri, None)
        client.text_document_did_open(
            t.DidOpenTextDocumentParams(t.TextDocumentItem(uri, "step", next(VERSIONS), text))
        )

    def type(self, text):
        self.text = text
        self.client.diagnostics.clear()
        document = t.VersionedTextDocumentIdentifier(next(VERSIONS), self.uri)
        changes = [t.TextDocumentContentChangeWholeDocument(text)]
        self.client.text_document_did_change(t.DidChangeTextDocumentParams(document, changes))
        return self

    async def problems(self):
        async with asyncio.timeout(60):
            while self.uri not in self.client.diagnostics:
                await asyncio.sleep(0.01)
        return list(self.client.diagnostics[self.uri])

    async def problem(self):
        """The one problem: its text in the buffer, and its message."""
        (found,) = await self.problems()
        line = self.text.replace("\r", "").split("\n")[found.range.start.line].encode("utf-16-le")
        return line[2 * found.range.start.character : 2 * found.range.end.character].decode("utf-16-le"), found.message

    def at(self, marked):
        """`marked` is a piece of the text, with `|` for the cursor."""
        before = self.text[: self.text.index(marked.replace("|", "")) + marked.index("|")].split("\n")
        position = t.Position(len(before) - 1, len(before[-1].encode("utf-16-le")) // 2)
        return {"text_document": t.TextDocumentIdentifier(self.uri), "position": position}

    async def hover(self, marked):
        await self.problems()
        found = await self.client.text_document_hover_async(t.HoverParams(**self.at(marked)))
        return found and found.contents.value.removeprefix("```step\n").replace("\n```", "")

    async def definition(self, marked):
        found = await self.client.text_document_definition_async(t.DefinitionParams(**self.at(marked)))
        return found and (found.uri, found.range.start.line, found.range.start.character)

    async def complete(self, marked):
        return {
            x.label: x for x in await self.client.text_document_completion_async(t.CompletionParams(**self.at(marked)))
        }


@pytest.fixture
def edit(client, tmp_path):
    """Opens a buffer in a folder that has `layers.step`, `model.step` and a config."""
    (tmp_path / "layers.step").write_text(LAYERS)
    (tmp_path / "model.step").write_text(MODEL)
    (tmp_path / "config.json").write_text(json.dumps({"hidden_size": 8, "vocab_size": 11, "vision": {"depth": 3}}))
    opened = []

    def open_buffer(text=MODEL, name="model.step"):
        opened.append(Buffer(client, name if ":" in name else (tmp_path / name).as_uri(), text))
        return opened[-1]

    yield open_buffer
    for buffer in opened:
        client.text_document_did_close(t.DidCloseTextDocumentParams(t.TextDocumentIdentifier(buffer.uri)))


async def test_errors_come_and_go_with_unsaved_text(edit):
    model = edit()
    assert await model.problems() == []
    for old, new, marked, words in [
        ("wide, 5)", "wide + x, 5)", "wide + x", "[24] and [8]"),
        ("config.hidden_size", "config.hiden_size", "config.hiden_size", "did you mean `hidden_size`"),
        ("3 * D)", "3 * ", "(", "never closed"),
        ("layers.step", "layer.step", '"layer.step"', "did you mean `layers.step`"),
        ("silu(x)", "sillu(x)", "sillu", "did you mean `silu`"),
    ]:
        text, message = await model.type(MODEL.replace(old, new)).problem()
        assert text == marked and words in message
    assert await model.type(MODEL).problems() == []


async def test_columns_are_utf_16_and_only_three_line_ends_count(edit):
    text = '\ufeff# \f \u2028\r\nname, wide = "😀😀é", zeros(3)\r\nboth = ["😀", wide, wide + ones(2)]\r\n'
    buffer = edit(text)
    assert (await buffer.problem())[0] == "wide + ones(2)"
    assert await buffer.hover('"😀", |wide') == "wide: f32[3]"
    assert await buffer.definition('"😀", wid|e') == (buffer.uri, 1, 6)
    assert (await buffer.complete('"😀", wi|'))["wide"].text_edit.range.start.character == 14


async def test_an_error_in_a_used_file_is_shown_in_both(edit):
    model, layers = edit(), edit(LAYERS, "layers.step")
    assert await model.problems() == await layers.problems() == []
    assert (await layers.type(LAYERS.replace("x + average", "x + average[:3]")).problem())[0] == "x + average[:3]"
    text, message = await model.problem()
    assert text == 'smooth("layers.{i}", silu(x))' and message.startswith("layers.step:8: ")
    (related,) = (await model.problems())[0].related_information
    assert (related.location.uri, related.location.range.start.line) == (layers.uri, 7)
    layers.type(LAYERS + "fn (")
    assert (await model.problem())[0] == '"layers.step"'


async def test_hover_gives_shapes_roles_and_values(edit):
    model = edit()
    assert await model.hover("wi|de =") == "wide: f32[24]  # activation"
    assert await model.hover("|embed[token") == "embed: f32[11, 8]  # constant, embed"
    assert await model.hover("[tok|en]") == "token: i32[]  # parameter"
    assert await model.hover("{|i}") == "i: 0\ni: 1"
    assert await model.hover("config.hid|den") == "config.hidden_size: 8"
    assert await model.hover("smo|oth") == "# A moving average.\nlayer smooth(name, x,\n             rate = 0.1)"
    assert await model.hover("ret|urn") is None
    model.type(MODEL.replace("  for i", "  y = x +\n  for i"))
    assert await model.hover("wi|de =") == "wide: f32[24]  # activation"


async def test_a_file_of_layers_takes_shapes_from_a_program_that_uses_it(edit):
    layers = edit(LAYERS, "layers.step")
    assert await layers.hover("aver|age :=") == "average: f32[8]  # state, layers.0.average"
    edit(f'# config: {FOLDER / "llama"}\nuse "llama.step"', "other.step")
    bundled = edit((BUNDLED / "nn.step").read_text(), (BUNDLED / "nn.step").as_uri())
    assert await bundled.problems() == []
    assert "f32[64, 2, 8]  # state, KV cache" in await bundled.hover("ke|ys[pos] :=")


async def test_without_a_config_only_certain_errors_are_reported(edit, tmp_path):
    (tmp_path / "config.json").write_text('{"port": 8080}')
    model = edit()
    assert await model.problems() == [] and "needs a config" in await model.hover("wi|de =")
    assert "has no parameter `rat`" in (await model.type(MODEL.replace("silu(x)", "x, rat = 1")).problem())[1]
    assert (await model.type(MODEL.replace("wide, 5", "wider, 5")).problem())[0] == "wider"
    assert await model.type("replace fn silu(x) { return silu() }\nassert config.depth > 1").problems() == []
    assert await model.type("N = draft_config.heads\nstep s() { return zeros(N) }").problems() == []
    for line in ('# config: {"hidden_size": 2, "vocab_size": 3}', f"# config: {FOLDER / 'llama' / 'config.json'}"):
        assert await model.type(f"{line}\n{MODEL}").hover("|D =") in ("D: 2", "D: 32")
    assert (await model.type(f"# config: nowhere\n{MODEL}").problem())[0] == "nowhere"
    untitled = edit("step s() { return zeros(config.from_the_setting) + ones(2) }", "untitled:Untitled-1")
    assert "[7] and [2]" in (await untitled.problem())[1]


async def test_code_that_never_runs_gives_warnings(edit):
    found = await edit(MODEL + "fn spare() { return missing }\nfn rms(x) { }").problems()
    assert [(x.severity, x.range.start.line) for x in found] == [(t.DiagnosticSeverity.Warning, n) for n in (13, 12)]


async def test_definitions_are_found_in_half_typed_text(edit, tmp_path):
    model = edit(MODEL.replace("3 * D)", "3 * ").removesuffix("}\n"))
    assert await model.definition("silu(|x)") == (model.uri, 5, 2)
    assert await model.definition("wi|de, 5") == (model.uri, 9, 2)
    assert await model.definition("[|token]") == (model.uri, 4, 12)
    assert await model.definition("smo|oth") == ((tmp_path / "layers.step").as_uri(), 3, 6)
    assert await model.definition("lay|ers.step") == ((tmp_path / "layers.step").as_uri(), 0, 0)
    for marked, path, start in (
        ('line|ar("down', BUNDLED / "nn.step", "layer linear("),
        ("si|lu", PRELUDE, "fn silu("),
    ):
        uri, line, _ = await model.definition(marked)
        assert uri == path.as_uri() and path.read_text().split("\n")[line].startswith(start)
    assert await model.definition("ran|ge") is None


async def test_completion_knows_what_is_in_scope(edit):
    model = edit(MODEL.replace("  wide =", "  y = concat([x, em\n  wide =") + "z = \nfn one(a) { return a + }")
    found = await model.complete("[x, em|")
    assert {"embed", "x", "i", "pos", "smooth", "linear", "softmax", "top_k", "context", "return"} <= found.keys()
    assert not {"wide", "average", "decode", "_per_row"} & found.keys()
    assert found["smooth"].detail == "smooth(name, x, rate = …)"
    assert {"decode", "x"} & (await model.complete("z = |")).keys() == {"decode"}
    assert "a" in await model.complete("a + |}")
    model.type('use "q\nv = config.vision\nD = config.hi\nn = v.\ns = "text {D\n# note\nk = config["vision"]["')
    await model.problems()
    assert {"layers.step", "qwen3.step"} <= (
        paths := await model.complete('use "q|')
    ).keys() and "model.step" not in paths
    assert (await model.complete("config.hi|"))["hidden_size"].detail == "8"
    assert [*await model.complete("n = v.|")] == [*await model.complete('"vision"]["|')] == ["depth"]
    assert "D" in await model.complete("{D|")
    assert await model.complete('"te|xt') == await model.complete("# no|te") == {}


async def test_a_slow_lift_holds_up_no_answer_and_gives_way(edit):
    slow = edit("total = 0\nfor i in range(900000) { total = total + i }\nstep s() { return total }")
    await asyncio.sleep(0.2)
    assert await slow.definition("return to|tal") == (slow.uri, 1, 25)
    assert slow.uri not in slow.client.diagnostics  # the lift is still running
    assert (await slow.type("x = nothing").problem())[0] == "nothing"
