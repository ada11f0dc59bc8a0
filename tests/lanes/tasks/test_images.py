"""Images in a prompt give transformers' logits, from the pixels on."""

import io
import json
import shutil

import numpy as np
import pytest
from encoder_goldens import FOLDER, assert_close, check_vision, expected, new_lane, pictures, shared_lane
from tokenizers import Tokenizer, models, pre_tokenizers

import lanec
from lanec.cli import main
from lanec.lanes.engine.prompts import Start, prepare_prompt
from lanec.lanes.tasks.images import read_image

Image = pytest.importorskip("PIL.Image")
CASE = "qwen3_5_vision"
GOLDEN = expected(CASE)
TEMPLATE = (
    "{% for message in messages %}{% if message.content is string %}{{ message.content }} {% else %}"
    "{% for part in message.content %}{{ 't64 t66 t65' if part.type == 'image' else part.text }} {% endfor %}"
    "{% endif %}{% endfor %}"
)


def png(array, **options):
    file = io.BytesIO()
    Image.fromarray(array).save(file, "PNG", **options)
    return file.getvalue()


def opened(lane):
    return Start(calls=prepare_prompt(lane, GOLDEN["prompt"], False, pictures(), begun=False).calls).sequence(lane)


@pytest.mark.parametrize(("case", "target"), [(CASE, "numpy"), (CASE, "cpu"), ("qwen3_5_moe_vision", "numpy")])
def test_logits_match_transformers(case, target):
    check_vision(shared_lane(case, target), case)


def test_prefill_stays_batched():
    assert not shared_lane(CASE, "cpu").backend.plan.steps["decode"].loops


def test_generating_alone_and_in_the_engine():
    lane = shared_lane(CASE, "cpu")
    generation = lane.generate(GOLDEN["prompt"], 8, images=pictures(), ignore_end=True)
    list(generation)
    with lanec.Engine(lane) as engine:
        flipped = [picture[::-1] for picture in pictures()]
        requests = [engine.submit(GOLDEN["prompt"], 8, images=x, ignore_end=True) for x in (flipped, pictures())]
        while not all(request.finish for request in requests):
            engine.step()
    assert generation.tokens == requests[1].tokens == GOLDEN["answer"].tolist() != requests[0].tokens


def test_images_can_come_turn_by_turn_through_a_short_queue():
    lane, tokens = new_lane(CASE, "numpy", config={"max_image_tokens": 13}), GOLDEN["prompt"]
    with lane.sequence() as sequence:
        for part, picture in zip(np.split(tokens, [6, 9]), pictures(), strict=True):
            prepared = prepare_prompt(lane, part, False, picture, begun=True)
            Start(calls=prepared.calls, borrowed=sequence).sequence(lane)
            logits = sequence.prefill(prepared.tokens)
    assert_close(logits, GOLDEN["logits"][-1])
    with pytest.raises(lanec.Error, match="tokens, but there is room for 13"):
        lane.generate(tokens, images=pictures())


def test_forks_share_the_queue_though_decoding_writes_other_state():
    lane = shared_lane(CASE, "cpu")
    layout, sequence = lane.backend.plan.state, opened(lane)
    assert layout.slabs["queued"].read_only and not layout.slabs["taken"].read_only
    before, fork, queued = lane.backend.usage().bytes, sequence.fork(), sequence.state["queued"]
    assert_close(fork.prefill(GOLDEN["tokens"][:20]), GOLDEN["logits"][19])
    assert lane.backend.usage().bytes - before == layout.dense_bytes + layout.page_bytes
    fork.call("see", np.zeros((2, 4, 4, 3)), 1)
    assert not np.array_equal(fork.state["queued"], queued)
    np.testing.assert_array_equal(sequence.state["queued"], queued)


def test_rollback_and_restore_inside_an_image(tmp_path):
    lane = shared_lane(CASE, "cpu")
    sequence = opened(lane)
    sequence.prefill(GOLDEN["tokens"])
    sequence.rollback(7)
    sequence.save(tmp_path / "saved")
    for resumed in (sequence, lane.restore(tmp_path / "saved")):
        assert_close(resumed.prefill(GOLDEN["tokens"][7:]), GOLDEN["logits"][-1])


def test_without_images_it_is_the_text_model():
    with pytest.warns(lanec.Notice, match="never reads"):
        text_lane = lanec.compile(weights=FOLDER / CASE, target="numpy", cache="f32")
    tokens = [4, 66, 9, 30]
    assert_close(shared_lane(CASE, "cpu").sequence().prefill(tokens), text_lane.sequence().prefill(tokens))
    with pytest.raises(lanec.Error, match="compile the program `qwen3_5_vision`"):
        text_lane.generate(tokens, images=pictures())


def test_files_are_read_upright_and_at_any_depth():
    picture, exif = pictures()[0], Image.Exif()
    exif[0x0112] = 3  # stored upside down
    np.testing.assert_array_equal(read_image(png(picture[::-1, ::-1], exif=exif)), picture)
    np.testing.assert_array_equal(
        np.asarray(read_image(png(picture[..., 0] * np.uint16(257))))[..., 1], picture[..., 0]
    )


@pytest.mark.parametrize(
    ("prompt", "images", "words"),
    [
        ([1], "no/such.png", "No such file"),
        ([1], b"not an image", "format is unknown"),
        ([1], png(pictures()[1])[:200], "truncated"),
        ([1], np.zeros((4, 4, 3)), "cannot be this ndarray"),
        ([1], np.zeros((1, 300, 3), np.uint8), "too thin"),
        ([1, 66, 66], pictures()[0], r"2 place\(s\) for 1 image"),
        ([1] * 60, pictures()[0], "74 tokens, but the context holds 64"),
    ],
    ids=range(7),
)
def test_refusals(prompt, images, words):
    with pytest.raises(lanec.Error, match=words):
        shared_lane(CASE, "numpy").generate(prompt, images=images)


def test_the_run_command_picks_the_vision_program_and_fills_the_template(tmp_path, capsys):
    folder = shutil.copytree(FOLDER / CASE, tmp_path / "model")
    tokenizer = Tokenizer(models.WordLevel({f"t{token}": token for token in range(67)}, "t0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    (tmp_path / "a.png").write_bytes(png(pictures()[0]))
    command = ["run", "--weights", str(folder), "--target", "numpy", "--cache", "f32", "-n", "4", "--ignore-end"]
    command += ["--image", str(tmp_path / "a.png"), "-p", "t7 t8", "--json"]
    for extra, ids in (([], []), (["--raw"], []), (["--system", "t5"], [5])):
        assert main(command + extra) == 0
        generation = shared_lane(CASE, "numpy").generate(
            [*ids, 64, 66, 65, 7, 8], 4, images=pictures()[0], ignore_end=True
        )
        list(generation)
        result = json.loads(capsys.readouterr().out)
        assert (result["tokens"], result["prompt_tokens"]) == (generation.tokens, generation.prompt_tokens)


def test_a_chat_with_images_has_a_switch_and_reasoning(tmp_path):
    folder = shutil.copytree(FOLDER / CASE, tmp_path / "model")
    tokenizer = Tokenizer(models.WordLevel({f"t{token}": token for token in range(67)}, "t0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    program, template = shared_lane(CASE, "numpy").model.program, TEMPLATE + "{{ ' <think>' if enable_thinking }}"
    lane = lanec.compile(program, weights=folder, target="numpy", chat_template=template)
    for effort, thinks in (("none", False), ("high", True)):
        list(generation := lane.generate("t7", 2, images=pictures()[0], ignore_end=True, reasoning_effort=effort))
        assert (bool(generation.reasoning), bool(generation.text)) == (thinks, not thinks)


def test_a_size_that_is_no_mapping_is_refused():
    lane = new_lane(CASE, "numpy", config={"preprocessor": {"size": 224}})
    with pytest.raises(lanec.Error, match="`size` is 224"):
        lane.generate([1], images=pictures()[0])
