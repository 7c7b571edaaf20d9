"""`--model timm:NAME`, with timm's real models. Only the download of their weights is mocked."""

import sys

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from momentpool.lab import LabError, compare
from momentpool.lab.data.loading import load_dataset
from momentpool.lab.models import load_model
from momentpool.lab.nets.pooling import replace_pooling
from momentpool.lab.nets.timm_models import get_pretrained_config
from momentpool.lab.predict import predict

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_report")]
OPTIONS = {"model": "timm:test_resnet", "pretrained": True, "image_size": 32, "epochs": 1, "precision": "float32"}


@pytest.fixture
def downloads(monkeypatch):
    """The names of the models whose weights timm would have downloaded."""
    names = []

    def record_download(model, **_):
        names.append(model.pretrained_cfg["architecture"])

    monkeypatch.setattr("timm.models._builder.load_pretrained", record_download)
    return names


@pytest.fixture(scope="module")
def fine_tuning_cache():
    return {}


@pytest.fixture
def fine_tuned_directory(fine_tuning_cache, tmp_path_factory, image_directory, downloads):
    """The output directory of one run with moment pooling, which the tests share and must not modify."""
    if not fine_tuning_cache:
        directory = tmp_path_factory.mktemp("fine_tuned") / "out"
        compare(image_directory, "moment", seeds=1, out=directory, **OPTIONS)
        assert set(downloads) == {"test_resnet"}
        downloads.clear()
        fine_tuning_cache["directory"] = directory
    return fine_tuning_cache["directory"]


@pytest.fixture
def fine_tuned_model(fine_tuned_directory):
    return load_model(fine_tuned_directory, model=OPTIONS["model"])


def test_pretrained_model_uses_fine_tuning_recipe(fine_tuned_model):
    recipe = fine_tuned_model.recipe
    assert (recipe.optimizer, recipe.lr, recipe.ramp) == ("adamw", 0.001, 0.5)
    assert fine_tuned_model.net.maxpool.strength == 0.25


def test_pretrained_model_uses_timm_resizing(fine_tuned_model):
    config = fine_tuned_model.net.pretrained_cfg
    assert fine_tuned_model.preparation.resizing == (config["interpolation"], config["crop_pct"], True)


def test_pretrained_model_uses_timm_normalization(fine_tuned_model):
    config = fine_tuned_model.net.pretrained_cfg
    expected = (1 - np.mean(config["mean"])) / np.mean(config["std"])
    white_image = torch.full((1, 32, 32, 1), 255)
    assert fine_tuned_model.normaliser(white_image).unique().item() == pytest.approx(expected)


def test_load_model_requires_timm_name(fine_tuned_directory):
    with pytest.raises(LabError, match="name it again with --model"):
        load_model(fine_tuned_directory)


@pytest.mark.usefixtures("fine_tuned_model")
def test_load_model_downloads_nothing(downloads):
    assert not downloads


def test_predict_uses_training_resizing(fine_tuned_model, image_directory):
    dataset = load_dataset(str(image_directory), image_size=32, resizing=fine_tuned_model.preparation.resizing)
    images = np.concatenate([dataset.train.images, dataset.test.images])
    expected = fine_tuned_model.probabilities(images).max(axis=1)
    actual = [prediction.probability for prediction in predict(fine_tuned_model, [image_directory])]
    np.testing.assert_allclose(sorted(actual), sorted(expected), atol=1e-5)


@pytest.mark.usefixtures("downloads")
def test_resumed_directory_keeps_its_resizing(image_directory):
    compare(image_directory, "max", seeds=1, out="out", resize="stretch", **OPTIONS)
    model = compare(image_directory, "max", seeds=2, out="out", **OPTIONS).model(seed=1)
    assert model.preparation.resizing.crop_fraction == 1


@pytest.mark.parametrize(("name", "expected"), [("test_resnet", True), ("test_vit", False)])
def test_pretrained_config_detects_batch_norm(name, expected):
    assert get_pretrained_config(name).has_batch_norm == expected


@pytest.mark.parametrize("name", ["test_resnet", "resnet18.tv_in1k"])
@pytest.mark.parametrize("shape", [(300, 451), (500, 250), (64, 64)], ids=str)
def test_resizing_matches_timm(name, shape):
    import timm

    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(*shape, 3), dtype=np.uint8))
    data_config = timm.data.resolve_data_config(timm.get_pretrained_cfg(name).to_dict())
    resize, crop, *_ = timm.data.create_transform(**data_config).transforms
    expected = np.asarray(crop(resize(image))).astype(int)
    config = get_pretrained_config(name)
    actual = np.asarray(config.resizing.apply(image, config.image_size, config.image_size))
    np.testing.assert_allclose(actual, expected, atol=2)


@pytest.mark.parametrize("pool", ["moment", "stochastic", "avg"])
@pytest.mark.filterwarnings("error:these pools")
def test_same_padded_pool_is_replaced(pool):
    from timm.layers.pool2d_same import MaxPool2dSame

    x = torch.rand(2, 3, 8, 8)
    actual = replace_pooling(nn.Sequential(MaxPool2dSame(3, stride=2)), pool, strength=1).eval()(x)
    expected = replace_pooling(nn.MaxPool2d(3, stride=2, ceil_mode=True), pool, strength=1).eval()(x)
    # timm pads with -inf, and a window that contains -inf is max pooled.
    region = slice(None) if pool == "avg" else slice(-1)
    torch.testing.assert_close(actual[..., region, region], expected[..., region, region])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": "timm:absent", "pretrained": True}, "timm:absent could not be built.*Unknown model"),
        ({"pretrained": True}, "--pretrained is for a timm model"),
        ({"resize": "model"}, "--resize model is for a timm model"),
    ],
)
def test_invalid_options_are_rejected(image_directory, options, message):
    with pytest.raises(LabError, match=message):
        compare(image_directory, **options)


def test_missing_timm_error_gives_install_command(image_directory, monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises(LabError, match="pip install timm"):
        compare(image_directory, model="timm:test_resnet")
