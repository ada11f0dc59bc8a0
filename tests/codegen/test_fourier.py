"""`rfft` on the CPU, against NumPy in f64."""

import numpy as np
import pytest
from compiling import compile_text
from transforms import LENGTHS, PLACES, check_lengths, check_places, lengths_program, signals

import lanec
from lanec.ir.fourier import transform_of


def test_every_kind_of_length(tmp_path):
    one, three = (compile_text(tmp_path, lengths_program(LENGTHS), target="cpu", threads=n) for n in (1, 3))
    x = signals(9, max(LENGTHS))
    whole = check_lengths(three, LENGTHS, x)
    for rows in (slice(0, 1), slice(4, 9)):
        for some, everything in zip(one.sequence().call("spectra", x[rows]), whole, strict=True):
            np.testing.assert_array_equal(some, everything[rows])


def test_among_other_axes_and_in_a_recurrence(tmp_path):
    check_places(compile_text(tmp_path, PLACES, target="cpu"))


@pytest.mark.parametrize("length", [2**20, 2**20 - 3, 2 * 65537, 3**11])
def test_the_work_grows_as_n_log_n(length):
    transform = transform_of(length)
    assert transform.size < 3 * length
    assert sum(x.radix for x in transform.passes) < 3 * np.log2(transform.size)


def test_a_length_past_the_limit_is_refused(tmp_path):
    with pytest.raises(lanec.Error, match="limit is 16,777,216"):
        compile_text(tmp_path, "step f(x[16777217]: f32) { return rfft(x) }")
