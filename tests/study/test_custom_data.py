import shutil

import numpy as np
import pytest
import tifffile
from PIL import Image

from hyperdn_lib.data import datasets
from hyperdn_lib.data.splits import make_validation_mask
from hyperdn_lib.image.conversion import to_uint8
from hyperdn_lib.study import profiles, sources
from hyperdn_lib.study.study import Study


@pytest.fixture
def clean_images(tmp_path, monkeypatch):
    """Eight images: colour and grey, of mixed sizes and depths."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my images").mkdir()
    clean = {}
    for i in range(8):
        x = datasets.sample_crops("bundled-train", 130 + 4 * i, 8, (0.3, 0.5))[i].load_pixels()[:, :130]
        x = x.mean(axis=2) if i % 4 == 1 else x
        path = tmp_path / "my images" / f"{i}.{'tif' if i % 4 > 1 else 'png'}"
        pixels = [to_uint8(x), np.uint16(x * 65535), np.uint16(x * 65535), 255 * x][i % 4]
        tifffile.imwrite(path, pixels, photometric="rgb") if i % 4 > 1 else Image.fromarray(pixels).save(path)
        clean[path.name] = np.atleast_3d(x)
    return clean


def test_shared_directory_is_split_by_image_and_labelled(clean_images, tmp_path):
    shutil.copy("my images/0.png", "my images/0 copy.png")
    study = Study("quick", {"pool": "my images", "main_test_set": "./my images/", "jobs": 1}, tmp_path / "out")
    config = study.config
    training, testing = datasets.index_dataset(config.large_pool), datasets.index_dataset(config.mixed_test_set)
    assert (len(training), len(testing)) == (6, 2) and set(training) | set(testing) == set(clean_images)
    assert config.test_sets == [config.main_test_set] and profiles.load_profile("quick", config.model_dump()) == config
    for name, read in (training | testing).items():
        assert np.abs(read() / 255 - clean_images[name]).max() < 0.004
    (labels,) = study.get_labels({sources.make_small_source(config, "l2-tv", "gaussian"): 6}, save=True)
    assert set(labels.table["photo"]) == set(training) and len(list(tmp_path.glob("out/labels/*.parquet"))) == 1
    assert 0 < make_validation_mask(config.pool, labels.table["photo"], 0.01).sum() < 6


def test_unusable_directories_raise(clean_images, tmp_path):
    (tmp_path / "two").mkdir()
    for name in ("0.png", "4.png"):
        Image.open(f"my images/{name}").save(f"two/other-{name}.bmp")
    for changes, message in [
        ({"pool": "my images", "main_test_set": "two"}, "equals test image other-"),
        ({"pool": "two"}, "2 distinct images; training needs 4"),
        ({"pool": "my images", "large_size": 256}, "under 256 pixels"),
        ({"pool": "absent"}, "neither a directory nor"),
    ]:
        with pytest.raises(profiles.ProfileError, match=message):
            profiles.load_profile("quick", changes)
