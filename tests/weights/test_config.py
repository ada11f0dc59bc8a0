import math

import pytest

from lanec.base.errors import Error
from lanec.weights.checkpoint import overlay, read_config, read_json

TEXT = '{\r\n\t"name": "é",\r\n\t"limit": [0.0, Infinity], "low": {"__float__": "-Infinity"}, "odd": NaN\r\n}'


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_json_as_editors_and_transformers_write_it(tmp_path, encoding):
    (tmp_path / "config.json").write_bytes(TEXT.encode(encoding))
    config = read_config(tmp_path)
    assert math.isnan(config.pop("odd"))
    assert config == {"name": "é", "limit": [0, math.inf], "low": -math.inf}


def test_the_preprocessor_is_a_part_of_the_config(tmp_path):
    (tmp_path / "config.json").write_text('{"a": 1}')
    (tmp_path / "preprocessor_config.json").write_text('{"feature_size": 128}')
    assert read_config(str(tmp_path)) == {"a": 1, "preprocessor": {"feature_size": 128}}
    (tmp_path / "processor_config.json").write_text('{"feature_extractor": {"feature_size": 80}}')
    assert read_config(tmp_path)["preprocessor"] == {"feature_size": 80}
    assert read_config("random") == read_config({}) == {}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{\n "a": 1\n "b": 2}', r"config.json:3:2: not valid JSON"),
        (b"", "not valid JSON"),
        (b"[1]", "does not hold a JSON object"),
        (b'{"a": "\xe9"}', "not UTF-8"),
        (b'{"a":' * 100_000, "nested too deeply|not valid JSON"),
        (b'{"a":' * 100 + b"1" + b"}" * 100, "nested too deeply"),
        (b'{"a": ' + b"9" * 5000 + b"}", "damaged"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ],
    ids=range(8),
)
def test_bad_json_is_named(tmp_path, content, message):
    (tmp_path / "config.json").write_bytes(content)
    with pytest.raises(Error, match=message):
        read_config(tmp_path)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(Error, match=r"cannot read .*absent\.json"):
        read_json(tmp_path / "absent.json")


def test_overlay_merges_deeply_and_copies():
    config = {"a": {"b": 1, "c": 2}, "scaling": None, "x.y": 1, "list": [1, 2]}
    changes = {"a": {"b": 5}, "a.d.e": 6, "scaling.factor": 2.0, "x.y": 7, "list": (3,)}
    merged = overlay(config, changes)
    assert merged == {"a": {"b": 5, "c": 2, "d": {"e": 6}}, "scaling": {"factor": 2.0}, "x.y": 7, "list": [3]}
    assert config == {"a": {"b": 1, "c": 2}, "scaling": None, "x.y": 1, "list": [1, 2]}
    assert overlay(config, {"a": None})["a"] is None


def test_overlay_refuses_what_it_cannot_merge():
    with pytest.raises(Error, match="`size` has no keys"):
        overlay({"size": 3}, {"size.x": 1})
    with pytest.raises(Error, match="give a mapping"):
        overlay({}, "size=3")
    loop = {}
    loop["again"] = loop
    with pytest.raises(Error, match="nested too deeply"):
        overlay({}, loop)
