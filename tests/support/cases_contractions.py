"""Cases of `einsum`, convolution and pooling."""

import numpy as np
from case_kit import expressions, normal, over_rows


def patches(x, sizes, stride=1, padding=0, dilation=1, fill=0):
    """[*places, channels, *taps], of x[*axes, channels]."""
    x = np.pad(x, [(padding, padding)] * len(sizes) + [(0, 0)], constant_values=fill)
    spans = [(size - 1) * dilation + 1 for size in sizes]
    found = np.lib.stride_tricks.sliding_window_view(x, spans, range(len(sizes)))
    return found[*[slice(None, None, stride)] * len(sizes), :, *[slice(None, None, dilation)] * len(sizes)]


def convolved(x, weight, groups=1, **options):
    parts = zip(np.split(x, groups, -1), np.split(weight, groups), strict=True)
    axes = [range(1 - weight.ndim, 0)] * 2
    return np.concatenate([np.tensordot(patches(x, w.shape[2:], **options), w, axes) for x, w in parts], -1)


W = {
    name: normal(name, *shape) / 4
    for name, shape in {
        "dense": (20, 6, 3),
        "grouped": (4, 3, 2),
        "single": (12, 1, 5),
        "square": (5, 6, 3, 2),
        "each": (6, 1, 3, 3),
        "wide": (96, 1, 18),
        "bias": (20,),
        "heads": (3, 6, 4),
        "matrix": (6, 6),
    }.items()
}
IMAGE, ROWS = normal("image", 5, 7, 6), normal("rows", 11, 6)
SUMS = {
    "hwc,ecd->hwed": (IMAGE, W["heads"]),
    "...c,dc": (IMAGE, W["matrix"]),
    "hwc,hvc->hwv": (IMAGE, IMAGE),
    "hwc,cc->w": (IMAGE, W["matrix"]),
    "hwc,cd,edf->fh": (IMAGE, W["matrix"], W["heads"]),
}
NAMES = {id(x): name for name, x in {**W, "x": IMAGE}.items()}

CASES = [
    expressions(
        "einsum",
        {f'einsum("{s}", {", ".join(NAMES[id(x)] for x in xs)})': np.einsum(s, *xs) for s, xs in SUMS.items()}
        | {'einsum("ec,ecd->d", x[0, :2], heads[ids])': np.einsum("ec,ecd->d", IMAGE[0, :2], W["heads"][[2, 0]])},
        weights={name: W[name] for name in ("heads", "matrix")},
        x=IMAGE,
        ids=[2, 0],
    ),
    expressions(
        "convolution and pooling of an image",
        {
            "conv2d(x, square, stride = 2, padding = 1)": convolved(IMAGE, W["square"], stride=2, padding=1),
            'conv2d(x, each, padding = "same", groups = 6)': convolved(IMAGE, W["each"], 6, padding=1),
            "conv1d(x, grouped, dilation = 2, groups = 2)": [convolved(x, W["grouped"], 2, dilation=2) for x in IMAGE],
            "max_pool2d(x, 3, 2, 1)": patches(IMAGE, (3, 3), 2, 1, fill=-np.inf).max((-2, -1)),
            "avg_pool2d(x, 2, ceil_mode = true)": np.nanmean(
                patches(np.pad(IMAGE, [(0, 1), (0, 1), (0, 0)], constant_values=np.nan), (2, 2), 2), (-2, -1)
            ),
        },
        weights={name: W[name] for name in ("square", "each", "grouped")},
        x=IMAGE,
    ),
    over_rows(
        "convolution, pooling and einsum over rows",
        lambda x: {
            "conv1d(x, dense, bias, 2, 1)": convolved(x, W["dense"], stride=2, padding=1) + W["bias"],
            "conv1d(x, grouped, groups = 2)": convolved(x, W["grouped"], 2),
            "conv1d(x, single, padding = [4, 0], groups = 6)": convolved(x, W["single"], 6, padding=4)[: len(x)],
            "conv1d(repeat(x, 16), wide, padding = 9, groups = 96)": convolved(
                x.repeat(16, 1), W["wide"], 96, padding=9
            ),
            "max_pool1d(x, 2)": patches(x, (2,), 2).max(-1),
            "avg_pool1d(x, 3, 1, 1, count_include_pad = false)": np.nanmean(patches(x, (3,), 1, 1, fill=np.nan), -1),
            'einsum("tc,sc,sd->td", x, x[1:], x[1:])': x @ x[1:].T @ x[1:],
        },
        counts=(2, 5, 11),
        weights={name: W[name] for name in ("dense", "bias", "grouped", "single", "wide")},
        x=ROWS,
    ),
]
