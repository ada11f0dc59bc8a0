"""A kernel that writes one float too many. test_rig.py runs it under AddressSanitizer, which must stop it."""

import numpy as np
from cuda_rig import emulated, run_kernel

SOURCE = 'struct job { float *x; };\nextern "C" __global__ void overflow(job j) { j.x[threadIdx.x + 1] = 0; }'


def test_overflow():
    with emulated():
        run_kernel(SOURCE, "overflow", np.ones(64))
