"""Inference of one intensity range per dataset, and its reuse by trained models."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from PIL import Image
from PIL.TiffImagePlugin import PHOTOMETRIC_INTERPRETATION

from momentpool.lab import compare
from momentpool.lab.data.images.loader import read_images
from momentpool.lab.data.images.preprocess import LegacyPreprocessing, Preprocessing
from momentpool.lab.data.loading import load_dataset
from momentpool.lab.errors import LabError
from momentpool.lab.export import export_model
from momentpool.lab.models import load_model
from momentpool.lab.predict import predict

from .custom_files import LABELS, PIXELS, rescale_pixels, save_image


def load_through_npz(images):
    """Save `images` as a dataset, load it, and return the first channel of the result in the original order."""
    np.savez("set.npz", x_train=images[:50], y_train=LABELS[:50], x_test=images[50:], y_test=LABELS[50:])
    dataset = load_dataset("set.npz")
    return np.concatenate([dataset.train.images, dataset.test.images])[..., 0]


INTENSITY_RANGES = [
    *((0, white, np.uint16) for white in (255, 1023, 4095, 16383)),
    *((0, white, np.float32) for white in (1, 255, 4095, 100, 0.001)),
    (-1, 1, np.float16),
    (-3, 3, np.float64),
    (-128, 127, np.int8),
    (-1000, 3000, np.int16),
    (29000, 31000, np.uint16),
]


@pytest.mark.parametrize(("black", "white", "dtype"), INTENSITY_RANGES)
def test_rescales_to_full_range(black, white, dtype):
    np.testing.assert_allclose(load_through_npz(rescale_pixels(PIXELS, black, white, dtype)), PIXELS, atol=4)


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int64, np.float32])
def test_rescales_binary_images(dtype):
    np.testing.assert_equal(load_through_npz((PIXELS > 127).astype(dtype)), np.where(PIXELS > 127, 255, 0))


def test_dark_uint8_images_are_not_rescaled():
    np.testing.assert_equal(load_through_npz(PIXELS // 4), PIXELS // 4)


@pytest.mark.parametrize(
    ("white", "dtype", "outlier"),
    [
        (4095, np.uint16, 65535),
        (4095, np.int16, -32768),
        *((1, np.float32, value) for value in (1.0000002, 9e9, -5, np.nan)),
    ],
)
@pytest.mark.parametrize("index", [np.s_[3, 3, 3], np.s_[55, 3, 3], np.s_[:, 0, 0], np.s_[55, :8]], ids=str)
def test_outliers_do_not_affect_range(white, dtype, outlier, index):
    images = rescale_pixels(PIXELS, 0, white, dtype)
    images[index] = outlier
    expected = PIXELS.copy()
    expected[index] = 255 if outlier > 0 else 0
    np.testing.assert_equal(load_through_npz(images), expected)


def test_hot_pixels_do_not_affect_range():
    images = rescale_pixels(PIXELS, 0, 4095, np.uint16)
    images[:, 3, :2] = 65535
    expected = PIXELS.copy()
    expected[:, 3, :2] = 255
    np.testing.assert_equal(load_through_npz(images), expected)


@pytest.mark.parametrize(("white", "opaque", "dtype"), [(255, 1, np.float32), (4095, 65535, np.uint16)])
def test_array_alpha_has_separate_range(white, opaque, dtype):
    gray = rescale_pixels(PIXELS, 0, white, dtype)
    alpha = np.full(PIXELS.shape, opaque, dtype=dtype)
    alpha[:, 0] = 0
    expected = PIXELS.copy()
    expected[:, 0] = 255
    np.testing.assert_equal(load_through_npz(np.stack([gray, gray, gray, alpha], axis=-1)), expected)


@pytest.mark.parametrize(("preprocessing", "expected"), [(Preprocessing(), PIXELS[0]), (LegacyPreprocessing(), 255)])
def test_all_zero_alpha(preprocessing, expected):
    save_image(Image.fromarray(np.dstack([PIXELS[0], np.zeros_like(PIXELS[0])])), "a.png")
    np.testing.assert_equal(read_images([Path("a.png")], (16, 16, 1), preprocessing)[0, ..., 0], expected)


def test_rejects_mixed_intensity_ranges():
    with pytest.raises(
        LabError, match="differ in intensity range: the dataset has black at 0 and white at 255, but 30"
    ):
        load_through_npz(PIXELS / np.where(LABELS, 1, 255)[:, None, None])


def test_each_dtype_kind_has_separate_range():
    np.savez("set.npz", x_train=PIXELS[:50], y_train=LABELS[:50], x_test=PIXELS[50:] / 255, y_test=LABELS[50:])
    np.testing.assert_equal(load_dataset("set.npz").test.images[..., 0], PIXELS[50:])


@pytest.fixture(scope="module")
def model_12_bit(tmp_path_factory):
    """A model trained on 12-bit images. The function-scoped `no_report` fixture does not cover this."""
    root = tmp_path_factory.mktemp("12_bit")
    for index, values in enumerate(rescale_pixels(PIXELS[:20], 0, 4095, np.uint16)):
        save_image(Image.fromarray(values), root / f"photos/{index % 2}/{index}.png")
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr("momentpool.lab.report.html.render_report", lambda *args, **kwargs: "")
        compare(root / "photos", "max", seeds=1, epochs=1, width=4, out=root / "out")
    return load_model(root / "out")


@pytest.mark.slow
def test_predict_uses_training_range(model_12_bit):
    # In isolation, this image would be inferred to have 10 bits.
    save_image(Image.fromarray(rescale_pixels(PIXELS[0], 0, 1024, np.uint16)), "dark.png")
    images = read_images([Path("dark.png")], model_12_bit.image_shape, model_12_bit.preparation)
    np.testing.assert_allclose(images[0, ..., 0], PIXELS[0] / 4, atol=1)
    assert predict(model_12_bit, ["dark.png"])[0].probability == model_12_bit.probabilities(images).max()


@pytest.mark.slow
def test_predict_rejects_image_above_training_range(model_12_bit):
    save_image(Image.fromarray(rescale_pixels(PIXELS[0], 0, 65535, np.uint16)), "16-bit.png")
    with pytest.raises(LabError, match="the model's images have black at 0 and white at 4,095"):
        predict(model_12_bit, ["16-bit.png"])


@pytest.mark.slow
def test_export_stores_training_range(model_12_bit):
    export_model(model_12_bit, Path("model.onnx"))
    metadata = onnxruntime.InferenceSession("model.onnx").get_modelmeta().custom_metadata_map
    assert json.loads(metadata["pixel_scales"]) == {"integer": [0, 4095]}
    assert "white at 4,095" in metadata["preparation"]


def test_legacy_preprocessing_ignores_16_bit_white_is_zero():
    save_image(
        Image.fromarray(rescale_pixels(PIXELS, 0, 65535, np.uint16)[0]),
        "a.tif",
        tiffinfo={PHOTOMETRIC_INTERPRETATION: 0},
    )
    np.testing.assert_equal(read_images([Path("a.tif")], (16, 16, 1), LegacyPreprocessing())[0, ..., 0], PIXELS[0])
