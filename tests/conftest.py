import os
from pathlib import Path

import pytest
import torch

DEVICES = ["cpu", *(["cuda:0"] if torch.cuda.is_available() else [])]


@pytest.fixture(params=DEVICES)
def device(request):
    """Every device with real memory on this machine."""
    return request.param


@pytest.fixture(scope="session")
def public_data():
    """A folder with `traces/` and `configs/` from their public sources; not part of the project."""
    default = Path(__file__).resolve().parents[2] / "shared" / "data"
    folder = Path(os.environ.get("KVPOOL_TEST_DATA", default))
    if not folder.is_dir():
        pytest.skip("needs the public traces and model configs: set KVPOOL_TEST_DATA")
    return folder
