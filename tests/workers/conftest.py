import pytest
from rigs.workers import Cluster


@pytest.fixture
def cluster(device):
    """Makes clusters, and checks at the end that every block came back."""
    made = []

    def make(*arguments, **options):
        made.append(Cluster(device, *arguments, **options))
        return made[-1]

    yield make
    for each in made:
        each.finish()
