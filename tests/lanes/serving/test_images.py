"""Images in each chat API give what `generate` gives for them."""

import base64
import io
import json
import shutil

import pytest
from api_bodies import CHAT, MESSAGES, RESPONSES, body_for, recorded_prompts
from asgi_calls import post
from encoder_goldens import FOLDER, pictures
from tokenizers import Tokenizer, models, pre_tokenizers

import lanec
from lanec.lanes.serving.apis import PATHS
from lanec.lanes.serving.app import App

Image = pytest.importorskip("PIL.Image")
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:the chat template does not list tools")]
TEMPLATE = (  # it looks for parts only in a user's message
    "{% for message in messages %}{% if message.content is string or message.role != 'user' %}{{ message.content }} "
    "{% else %}{% for part in message.content %}{{ ' t64 t66 t65 ' if part.type == 'image' else part.text }}"
    "{% endfor %}{% endif %}{% endfor %}"
)


def encoded(picture):
    Image.fromarray(picture).save(file := io.BytesIO(), "PNG")
    return base64.b64encode(file.getvalue()).decode()


def part_for(path, data=None, url=None):
    source = {"type": "url", "url": url} if url else {"type": "base64", "media_type": "image/png", "data": data}
    url = url or f"data:image/png;base64,{data}"
    return {
        CHAT: {"type": "image_url", "image_url": {"url": url, "detail": "low"}},
        RESPONSES: {"type": "input_image", "image_url": url},
        MESSAGES: {"type": "image", "source": source},
    }[path]


def asking(path, *parts):
    content = [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
    body = {"input" if path == RESPONSES else "messages": [{"role": "user", "content": content}]}
    return body | {"max_tokens": 4, "temperature": 0, "ignore_eos": True}


@pytest.fixture(scope="module")
def app(tmp_path_factory):
    folder = shutil.copytree(FOLDER / "qwen3_5_vision", tmp_path_factory.mktemp("vision") / "model")
    tokenizer = Tokenizer(models.WordLevel({f"t{token}": token for token in range(67)}, "t0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(["t64", "t65", "t66"])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    with lanec.Engine(lanec.compile("qwen3_5_vision", weights=folder, target="numpy", context=256)) as engine:
        yield App(engine)


@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES])
def test_the_model_sees_the_images(app, path):
    texts = []
    for images in (pictures()[:2], [picture[::-1] for picture in pictures()[:2]]):
        ids = [7, 64, 66, 65, 8, 64, 66, 65]
        texts.append("".join(app.engine.lane.generate(ids, 4, images=images, ignore_end=True)))
        first, second = (part_for(path, encoded(image)) for image in images)
        assert f'"{texts[-1]}"'.encode() in post(app, path, asking(path, "t7", first, "t8", second)).body
    assert texts[0] != texts[1]


@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES])
def test_a_tool_can_return_an_image(app, monkeypatch, path):
    monkeypatch.setattr(app.engine, "submit", app.engine.submit)
    prompts = recorded_prompts(app.engine)
    body = body_for(path, [], ["t7", ("", "Oslo", [part_for(path, encoded(pictures()[0]))])]) | {"max_tokens": 1}
    assert post(app, path, body).error is None
    assert (prompts[0].count(64), prompts[0].count(65)) == (1, 1) and prompts[0].count(66) > 1


@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES])
def test_an_image_that_cannot_be_read_is_refused(app, reference, tmp_path, path):
    Image.fromarray(pictures()[0]).save(file := tmp_path / "a.png")
    for url in ("http://127.0.0.1/a.png", file.as_uri(), str(file)):
        assert "fetches no URL" in post(app, path, asking(path, part_for(path, url=url))).error["message"]
    assert "not valid base64" in post(app, path, asking(path, part_for(path, "é!"))).error["message"]
    assert "format is unknown" in post(app, path, asking(path, part_for(path, "AAAA"))).error["message"]
    blind = post(App(lanec.Engine(reference)), path, asking(path, part_for(path, encoded(pictures()[0]))))
    assert blind.status == 400 and "cannot read images" in blind.error["message"]


def test_the_pixels_of_unfinished_requests_are_bounded(app, monkeypatch):
    body = asking(CHAT, part_for(CHAT, encoded(pictures()[0])))
    _, [(_, args)] = app.engine.lane.encode_with_images([66], True, pictures()[:1], ())
    monkeypatch.setattr("lanec.lanes.serving.app.MOST_PIXEL_BYTES", int(2.5 * args[0].nbytes))
    assert [post(app, CHAT, body | {"n": n}).status for n in (2, 2, 3)] == [200, 200, 400]
    waiting = app._submit(PATHS[CHAT], json.dumps(body).encode(), False)
    assert post(app, CHAT, body | {"n": 2}).status == 429
    app.engine.cancel(waiting.requests[0])
