import pytest

from braze import settings


@pytest.fixture(autouse=True)
def _fuse_everything():
    with settings.override(fusion_min_elements=0):
        yield
