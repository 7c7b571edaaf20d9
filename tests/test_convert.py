"""`convert` on pooling modules."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from momentpool import (
    AdaptiveMomentPool2d,
    MomentPool1d,
    MomentPool2d,
    MomentPool3d,
    StochasticPool2d,
    convert,
    modules,
)
from momentpool._convert.methods import MOMENTPOOL_MODULES


class PoolWithCustomForward(nn.MaxPool2d):
    def forward(self, x):
        return super().forward(F.pad(x, (0, 1, 0, 1)))


class PoolWithBuffer(nn.MaxPool2d):
    def __init__(self):
        super().__init__(2)
        self.register_buffer("call_count", torch.zeros(()))


class FrozenBatchNorm2d(nn.Module):
    """Like torchvision's, it does not derive from a PyTorch normalization class."""


def build_model():
    block = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.MaxPool2d(3, 2, 1, ceil_mode=True))
    return nn.Sequential(block, nn.AvgPool2d(2), PoolWithBuffer(), nn.AdaptiveMaxPool2d((2, None)))


def get_pool_types(model):
    """Return the type of each pooling module in a model from `build_model`."""
    return [type(pool) for pool in (model[0][2], *model[1:])]


def test_convert_replaces_max_pools_in_place():
    model = build_model()
    assert convert(model) is model
    assert get_pool_types(model) == [MomentPool2d, nn.AvgPool2d, MomentPool2d, AdaptiveMomentPool2d]


def test_convert_preserves_output_shape():
    x = torch.rand(2, 3, 33, 33)
    assert convert(build_model())(x).shape == build_model()(x).shape


def test_convert_preserves_hooks():
    model = build_model()
    hooked_types = []
    model[2].register_forward_hook(lambda module, *_: hooked_types.append(type(module)))
    x = torch.rand(2, 3, 33, 33)
    model(x)
    convert(model)(x)
    assert hooked_types == [PoolWithBuffer, MomentPool2d]


def test_convert_preserves_state_dict_keys():
    actual = [key for key in convert(build_model()).state_dict() if "momentpool" not in key]
    assert actual == list(build_model().state_dict())


def test_convert_preserves_training_flags():
    model = build_model()
    model[2].eval()
    expected = [module.training for module in model.modules()]
    assert [module.training for module in convert(model).modules()] == expected


@pytest.mark.parametrize(
    ("pool_class", "expected_class"),
    [(nn.MaxPool1d, MomentPool1d), (nn.MaxPool2d, MomentPool2d), (nn.MaxPool3d, MomentPool3d)],
)
def test_convert_root_pool_preserves_arguments(pool_class, expected_class):
    expected = {"kernel_size": 5, "stride": 3, "padding": 1, "dilation": 2, "return_indices": True, "ceil_mode": True}
    pool = convert(pool_class(**expected))
    assert type(pool) is expected_class
    assert {name: getattr(pool, name) for name in expected} == expected


def test_method_table_lists_every_public_module():
    expected = {value for name, value in vars(modules).items() if name.endswith(("Pool1d", "Pool2d", "Pool3d"))}
    assert set(MOMENTPOOL_MODULES) == expected


def test_convert_keeps_shared_pool_shared():
    pool = nn.MaxPool1d(2)
    model = convert(nn.ModuleDict({"a": pool, "b": pool, "c": nn.ModuleList([pool])}), names="b")
    assert isinstance(model.a, MomentPool1d)
    assert model.a is model.b is model.c[0]


def test_average_option_converts_average_pools():
    assert isinstance(convert(build_model(), average=True)[1], MomentPool2d)


def test_names_option_limits_conversion():
    model = convert(build_model(), names=["0"])
    assert get_pool_types(model) == [MomentPool2d, nn.AvgPool2d, PoolWithBuffer, nn.AdaptiveMaxPool2d]


def test_stochastic_method_skips_adaptive_pools():
    with pytest.warns(UserWarning, match=r"3 \(stochastic pooling has no adaptive form\)"):
        model = convert(build_model(), method="stochastic")
    assert isinstance(model[2], StochasticPool2d)


def test_warning_lists_skipped_pools():
    skipped_pools = [
        PoolWithCustomForward(2),
        nn.AdaptiveMaxPool2d(1),
        nn.AdaptiveAvgPool2d((1, 1)),
        nn.AvgPool2d(2, divisor_override=1),
    ]
    message = r"0 \(PoolWithCustomForward overrides forward.*1, 2 \(global.*3 \(divisor_override"
    with pytest.warns(UserWarning, match=message):
        model = convert(nn.Sequential(*skipped_pools, nn.MaxPool2d(2)), average=True)
    assert list(model[:4]) == skipped_pools


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (nn.Linear(2, 2), {}, "there is no max pooling$"),
        (nn.Sequential(nn.AdaptiveMaxPool2d(1)), {}, "global pooling"),
        (build_model(), {"names": ["0", "stem"]}, r"but got \['stem'\]\. Its pooling modules are \['0.2'"),
        (build_model(), {"exclude": "stem"}, r"must list modules of the model, but got \['stem'\]"),
        (build_model(), {"exclude": ["0", "2", "3"]}, "average pooling"),
        (build_model(), {"names": []}, "names must list at least one module"),
        (nn.Sequential(nn.MaxPool2d(2)), {"exclude": "0"}, "names and exclude select"),
        (nn.Sequential(nn.MaxPool2d(3, 1, 1)), {}, "stride 1.*list it in names"),
        (build_model(), {"method": "soft"}, "method must be one of .*, but got 'soft'"),
        (nn.Sequential(nn.MaxPool2d(2), nn.MaxPool2d(2, padding=3)), {}, "padding=3"),
    ],
)
def test_failed_conversion_leaves_model_unchanged(model, options, message):
    expected = list(model.modules())
    with pytest.raises(ValueError, match=message):
        convert(model, **options)
    assert list(model.modules()) == expected


def test_second_conversion_replaces_settings():
    model = convert(build_model(), strength=0.2)
    convert(model, mode="nearest", eval_mode="nearest", strength=0)
    for pool in (model[2], model[3]):
        assert (pool.mode, pool.eval_mode, pool.strength) == ("nearest", "nearest", 0)


def test_second_conversion_replaces_method():
    model = convert(build_model(), mode="nearest", eval_mode="nearest", strength=0)
    with pytest.warns(UserWarning, match="no adaptive form"):
        convert(model, method="stochastic")
    assert type(model[2]) is StochasticPool2d


def test_max_method_restores_original_model():
    original = build_model()
    model = convert(copy.deepcopy(original), strength=0.2)
    convert(model, method="stochastic", exclude="3")
    convert(model, method="max")
    x = torch.rand(2, 3, 33, 33)
    assert get_pool_types(model) == [nn.MaxPool2d, nn.AvgPool2d, nn.MaxPool2d, nn.AdaptiveMaxPool2d]
    assert list(model.state_dict()) == list(original.state_dict())
    assert torch.equal(model(x), original(x))


@pytest.mark.parametrize(
    ("layer", "expected"),
    [
        (nn.BatchNorm2d(4), 0.25),
        (nn.LazyBatchNorm1d(), 0.25),
        (nn.SyncBatchNorm(4), 0.25),
        (nn.GroupNorm(2, 4), 0.25),
        (nn.LayerNorm(4), 0.25),
        (nn.InstanceNorm2d(4), 0.25),
        (FrozenBatchNorm2d(), 0.25),
        (nn.LocalResponseNorm(3), 1),
        (nn.ReLU(), 1),
    ],
    ids=lambda value: type(value).__name__,
)
def test_default_strength_depends_on_normalization(layer, expected):
    model = convert(nn.Sequential(nn.Sequential(layer), nn.MaxPool2d(2)), names="1")
    assert model[1].strength == expected


@pytest.mark.parametrize("options", [{"strength": 1}, {"mode": "nearest"}, {"eval_mode": "nearest"}], ids=str)
def test_options_override_batch_norm_default_strength(options):
    model = convert(nn.Sequential(nn.BatchNorm2d(4), nn.MaxPool2d(2)), **options)
    assert model[1].strength == 1


@pytest.mark.parametrize("names", [None, ["0", "1"]])
def test_stride_1_module_is_skipped(names):
    peak_finder = nn.MaxPool2d(3, stride=1, padding=1)
    model = nn.Sequential(nn.MaxPool2d(2, stride=(1, 2)), nn.Sequential(peak_finder))
    with pytest.warns(UserWarning, match=r"1\.0 \(stride 1"):
        convert(model, names=names)
    assert isinstance(model[0], MomentPool2d)
    assert model[1][0] is peak_finder


def test_listed_stride_1_module_is_converted_and_restored():
    model = convert(nn.Sequential(nn.MaxPool2d(3, stride=1, padding=1)), names="0")
    assert convert(model, strength=0.5)[0].strength == 0.5
    assert type(convert(model, method="max")[0]) is nn.MaxPool2d


@pytest.mark.filterwarnings("error:convert")
def test_exclude_covers_submodules_and_shared_modules():
    shared_pool = nn.MaxPool2d(2)
    excluded_block = nn.Sequential(shared_pool, nn.MaxPool2d(3, stride=1, padding=1))
    model = convert(nn.Sequential(shared_pool, excluded_block, nn.MaxPool2d(2)), exclude="1")
    assert [type(pool) for pool in (model[0], *model[1], model[2])] == [nn.MaxPool2d] * 3 + [MomentPool2d]
