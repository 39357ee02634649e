"""Image files give the pixels that Pillow shows, and classes without names have timm's order."""

import json

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps
from timm.data import ImageDataset

import command
import image_reference
from reference import SGD


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    state = image_reference.random_state("resnet18", classes=3)
    return image_reference.write_model(tmp_path_factory.mktemp("resnet") / "model", "resnet18", state, side=16)


def write_images(folder, classes, suffix, orientations=(1,)):
    random = np.random.default_rng(0)
    for name in classes:
        (folder / name).mkdir(parents=True)
        for orientation in orientations:
            exif = Image.Exif()
            exif[ExifTags.Base.Orientation] = orientation
            coarse = Image.fromarray(random.integers(256, size=(3, 3, 3), dtype=np.uint8))
            image = coarse.resize((21, 18), Image.Resampling.BICUBIC)
            image.save(folder / name / f"{orientation}.{suffix}", exif=exif, quality=95, subsampling=0)
    return folder


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "bmp"])
def test_images_are_read_upright(classifier, tmp_path, suffix):
    data = write_images(tmp_path / "stored", "abc", suffix, range(1, 9))
    for path in data.glob("*/*"):
        plain = tmp_path / "shown" / path.relative_to(data).with_suffix(".png")
        plain.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.array(ImageOps.exif_transpose(Image.open(path)))).save(plain)
    found, expected = (command.evaluate(classifier, folder, None) for folder in (data, tmp_path / "shown"))
    assert found["targets"] == 24
    # JPEG allows decoders to differ in their rounding.
    assert found["loss"] == pytest.approx(expected["loss"], rel=1e-3 if suffix == "jpg" else 0, abs=0)


@pytest.mark.parametrize("suffix", ["webp", "bmp"])
def test_an_image_that_is_cut_short_is_refused(classifier, tmp_path, suffix):
    path = write_images(tmp_path, "abc", suffix) / "b" / f"1.{suffix}"
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(AssertionError, match=f"1.{suffix} is damaged"):
        command.evaluate(classifier, tmp_path, None)


@pytest.mark.parametrize("classes", [["1", "2", "10"], ["ant", "Bee7", "bee012"]], ids=" ".join)
def test_a_head_without_names_takes_classes_in_timms_order(classifier, tmp_path, classes):
    data, lettered = write_images(tmp_path / "data", classes, "png"), write_images(tmp_path / "abc", "abc", "png")
    assert list(ImageDataset(str(data)).reader.class_to_idx) == classes
    expected = command.evaluate(classifier, lettered, None)["loss"]
    assert command.evaluate(classifier, data, None)["loss"] == pytest.approx(expected, rel=1e-5)

    recipe = SGD.but(lr=1e-4, min_lr=0, steps=2, warmup=0, seq_len=None, global_batch=3, micro_batch=3)
    command.train(classifier, data, tmp_path / "run", recipe, None, stop_after=1)
    run = command.train(classifier, data, tmp_path / "run", recipe, None, resume=True)
    assert json.loads((run.model / "config.json").read_text())["label_names"] == classes
