import pytest


@pytest.fixture(params=[False, True], ids=["plain", "strict"])
def strict(request):
    return request.param
