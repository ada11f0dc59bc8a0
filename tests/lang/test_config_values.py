"""What a program sees of its config: whole floats, and the defaults of absent keys."""

import numpy as np
import pytest

import lanec


def result(tmp_path, text, config, *args):
    (program := tmp_path / "p.step").write_text(text)
    return lanec.compile(program, weights="random", config=config, target="numpy").sequence().call("s", *args)


def test_a_whole_float_is_an_integer_only_where_one_is_needed(tmp_path):
    text = """
        tensor table[config.size // config.part.heads] = config.theta ** arange(config.size // config.part.heads)
        step s(pos) { return table[pos % config.windows[0]] }
    """
    config = {"size": 32.0, "part": {"heads": 8.0}, "windows": [4.0], "theta": 10000.0}
    assert result(tmp_path, text, config, 7) == np.float32(1e12)  # which i32 cannot hold


def test_a_fraction_is_refused_as_a_size_by_its_key(tmp_path):
    config = {"size": 32.5, "heads": 4.0}
    with pytest.raises(lanec.Error, match=r"a size must be a whole number, and `config\.size` is 32\.5"):
        result(tmp_path, "step s() { return zeros([config.size // config.heads]) }", config)


@pytest.mark.parametrize(("config", "expected"), [({}, [5, 1]), ({"cap": None}, [0, 0]), ({"cap": 2}, [2, 1])])
def test_a_default_serves_an_absent_key_but_not_a_null_one(tmp_path, config, expected):
    text = """
        defaults(config, cap = 5)
        defaults(config, cap = 9)
        step s() { return i32([config.cap ?? 0, "cap" in config]) }
    """
    assert result(tmp_path, text, config).tolist() == expected


@pytest.mark.parametrize("call", ["defaults(3, a = 1)", "defaults(config, a = zeros([2]))", "defaults(config, 1)"])
def test_defaults_are_for_a_config_and_known_at_compile_time(tmp_path, call):
    with pytest.raises(lanec.Error, match="default"):
        result(tmp_path, call + "\nstep s() { }", {})
