import os

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["MPT_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA GPU")


@pytest.fixture(scope="session")
def pool(private_cache):
    from tests.support.pool import Pool

    ranks = Pool()
    yield ranks
    ranks.close()


@pytest.fixture
def own_pool(private_cache):
    """For a test that makes process groups on some ranks only, after which torch names new ones unevenly."""
    from tests.support.pool import Pool

    ranks = Pool()
    yield ranks
    ranks.close()
