"""Programs with `rfft`, and checks of them that every target shares."""

import numpy as np

# The shortest; each radix, even and odd; Bluestein's method, even and odd; one too long for the stack.
LENGTHS = (1, 2, 3, 286, 105, 400, 34, 101, 8192)
PLACES = """
    tensor carried[12]
    step decode(token, pos) {
      real, imaginary = rfft(carried + f32(token == arange(12)))
      carried := concat([real, imaginary[1:6]]) / 4
      return carried
    }
    step planes(x[3, 130, 90]: f32) { return rfft(concat([x, 2 * x[:1]], axis = 0), axis = 1) }
"""


def lengths_program(lengths):
    spectra = ", ".join(f"stack(rfft(x[:, :{n}]), axis = 1)" for n in lengths)
    return f"step spectra(x[T, {max(lengths)}]: f32) {{ return {spectra} }}"


def signals(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def assert_spectrum(real, imaginary, signal, axis=-1):
    """A bin of white noise is about the root of the length, and f32 keeps seven digits."""
    wanted = np.fft.rfft(signal.astype(np.float64), axis=axis)
    np.testing.assert_allclose(real + 1j * imaginary, wanted, rtol=0, atol=2e-6 * np.sqrt(signal.shape[axis]))


def check_lengths(lane, lengths, x):
    results = lane.sequence().call("spectra", x)
    for length, both in zip(lengths, results, strict=True):
        assert_spectrum(both[:, 0], both[:, 1], x[:, :length])
        assert not both[:, 1, 0].any()
    return results


def check_places(lane):
    x = signals(3, 130, 90) / 2
    assert_spectrum(*lane.sequence().call("planes", x), np.concatenate([x, 2 * x[:1]]), axis=1)
    tokens, carried = [3, 0, 11, 5], np.zeros(12)
    for token, got in zip(tokens, lane.sequence().prefill(tokens, all_logits=True), strict=True):
        spectrum = np.fft.rfft(carried + (token == np.arange(12)))
        carried = np.concatenate([spectrum.real, spectrum.imag[1:6]]) / 4
        np.testing.assert_allclose(got, carried, atol=1e-6)
