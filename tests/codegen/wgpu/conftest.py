import pytest

import lanec
from lanec.lanes.backends.wgpu.device import open_device


@pytest.fixture
def device(monkeypatch):
    """The adapter, without its notice if it is a software one. A test may lower its `limits`."""
    try:
        device = open_device()
    except lanec.Error as error:
        pytest.skip(error.diagnostic.message)
    monkeypatch.setattr(device, "software", False)
    monkeypatch.setattr(device, "limits", device.limits)
    return device
