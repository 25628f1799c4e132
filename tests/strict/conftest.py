import pytest
from strict.support import Rig


@pytest.fixture
def rig(device):
    with Rig(device) as rig:
        yield rig
