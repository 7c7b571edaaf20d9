"""The figure of `momentpool explain`."""

from pathlib import Path

import matplotlib
import numpy as np
import pytest
import torch
from PIL import Image

from momentpool.functional import moment_pool2d
from momentpool.lab.errors import LabError
from momentpool.lab.explain import explain, select_example_window


@pytest.fixture
def digit_pixels(mnist_sample):
    return mnist_sample.train.images[0, ..., 0]


def test_example_window_values_match_its_coordinates(digit_pixels):
    window = select_example_window(digit_pixels)
    expected = digit_pixels[window.top : window.top + 4, window.left : window.left + 4]
    np.testing.assert_equal(window.values, expected)


def test_example_window_has_four_probable_elements(digit_pixels):
    assert (select_example_window(digit_pixels).probabilities > 0.04).sum() == 4


def test_example_window_probabilities_match_layer(digit_pixels):
    sample_count = 40_000
    window = select_example_window(digit_pixels)
    batch = torch.tensor(window.values).expand(sample_count, 4, 4)
    _, indices = moment_pool2d(batch, kernel_size=4, return_indices=True, seed=0, backend="reference")
    frequencies = np.bincount(indices.ravel(), minlength=16) / sample_count
    np.testing.assert_allclose(frequencies, window.probabilities.ravel(), atol=0.01)


def test_explain_is_independent_of_global_rng():
    rng_state = torch.get_rng_state()
    first_path = explain(image=None, out=Path("new/first.png"))
    assert torch.equal(torch.get_rng_state(), rng_state)
    torch.rand(1)
    second_path = explain(image=None, out=Path("second.png"))
    assert second_path.read_bytes() == first_path.read_bytes()
    assert Image.open(first_path).format == "PNG"


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("size", [(1, 1), (2000, 3)])
def test_explain_accepts_black_image_of_any_size_and_name(size):
    image_path = Path("$\\x$ 猫.jpg")
    Image.new("RGB", size).save(image_path)
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        svg = explain(image_path, Path("out.svg")).read_text(encoding="utf-8")
    assert "row 1.50, column 1.50" in svg
    assert svg.count("25.0%") == 4


@pytest.mark.parametrize(
    ("image", "out", "message"),
    [
        ("photo.png", "photo.png", "already exists"),
        ("photo.png", "out.doc", "must end in"),
        ("missing.png", "out.png", r"missing\.png: No such file"),
    ],
)
def test_explain_writes_nothing_for_invalid_arguments(image, out, message):
    Image.new("L", (8, 8)).save("photo.png")
    with pytest.raises(LabError, match=message):
        explain(Path(image), Path(out))
    assert [path.name for path in Path().iterdir()] == ["photo.png"]
    assert Image.open("photo.png").size == (8, 8)
