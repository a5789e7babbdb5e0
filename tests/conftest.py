import pytest
from hypothesis import settings

from hyperdn_lib.data import datasets

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def photo():
    return datasets.Crop("bundled-test", "chelsea", 20, 100, 256, 256).load_pixels()


@pytest.fixture(scope="session")
def crop():
    return datasets.Crop("bundled-train", "astronaut", 60, 160, 128, 48).load_pixels()
