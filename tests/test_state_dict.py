"""The entries of a converted model's state dict, and their validation on loading."""

import copy
import io

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn

from momentpool import MomentPool2d, convert, load_converted_state_dict, set_strength
from momentpool._state_dict import CONFIG_KEY, STRENGTH_KEY

CONVERT_OPTIONS = [
    {"strength": 0.3},
    {"method": "stochastic", "strength": 0.5, "calls": True},
    {"mode": "nearest", "eval_mode": "nearest", "calls": True},
    {"mode": "expected", "eval_mode": "sample", "strength": 0.7, "average": True},
    {"names": ["body.3"], "strength": 1},
    {"strength": 0, "calls": True},
]
pytestmark = pytest.mark.filterwarnings("ignore:convert")


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(2, 4, 3), nn.ReLU(), nn.MaxPool2d(2), nn.MaxPool2d(3, 1), nn.AvgPool2d(2))
        self.alias = self.body[2]

    def forward(self, x):
        return F.max_pool2d(self.body(x), 2)


def assert_same_outputs(actual_model, expected_model):
    x = torch.rand(2, 2, 26, 26)
    for training in (True, False):
        torch.manual_seed(1)
        actual = actual_model.train(training)(x)
        torch.manual_seed(1)
        expected = expected_model.train(training)(x)
        torch.testing.assert_close(actual, expected)


def copy_through_torch(state_dict):
    file = io.BytesIO()
    torch.save(state_dict, file)
    file.seek(0)
    return torch.load(file)


def copy_through_safetensors(state_dict):
    return safetensors.torch.load(safetensors.torch.save(state_dict))


def average_state_dicts(state_dicts, weights):
    """Return the weighted mean of each entry, as federated averaging computes it."""
    total_weight = sum(weights)
    averaged = dict.fromkeys(state_dicts[0], 0)
    for state_dict, weight in zip(state_dicts, weights, strict=True):
        for key, tensor in state_dict.items():
            averaged[key] = averaged[key] + tensor * (weight / total_weight)
    return averaged


def test_strength_0_adds_no_key():
    model = convert(Model(), calls=True)
    set_strength(model, 0)
    assert list(model.state_dict()) == list(Model().state_dict())


def test_conversion_adds_no_buffer():
    assert not list(convert(Model(), calls=True).buffers())


@pytest.mark.parametrize(
    ("options", "expected_codes"),
    [
        ({}, [1, 1, 2, 1]),
        ({"method": "stochastic", "mode": "expected"}, [2, 2, 2, 1]),
        ({"eval_mode": "nearest"}, [1, 1, 3, 1]),
    ],
)
def test_stored_format(options, expected_codes):
    state_dict = convert(nn.MaxPool2d(2), **options).state_dict()
    assert {key: tensor.tolist() for key, tensor in state_dict.items()} == {
        "momentpool_config__convert_the_model_before_loading": expected_codes,
        "momentpool_strength__convert_the_model_before_loading": 1,
    }


@pytest.mark.parametrize("options", CONVERT_OPTIONS, ids=str)
@pytest.mark.parametrize("copy_state_dict", [copy_through_torch, copy_through_safetensors])
@pytest.mark.parametrize("is_converted", [False, True])
def test_load_converted_state_dict_restores_outputs(options, copy_state_dict, is_converted):
    saved_model = convert(Model(), **options)
    model = convert(Model(), method="stochastic", calls=True) if is_converted else Model()
    assert load_converted_state_dict(model, copy_state_dict(saved_model.state_dict())) is model
    assert_same_outputs(model, saved_model)


def test_load_converted_state_dict_replaces_root_pool():
    state_dict = MomentPool2d(2, strength=0.3).state_dict()
    assert load_converted_state_dict(nn.MaxPool2d(2), state_dict).strength == 0.3


def test_partial_state_dict_keeps_strength():
    model = convert(Model(), strength=0.5)
    load_converted_state_dict(model, {"body.0.bias": torch.zeros(4)}, strict=False)
    assert model.body[2].strength == 0.5


def test_average_pool_at_strength_0_is_restored():
    saved_model = convert(Model(), average=True, strength=0)
    loaded_model = load_converted_state_dict(Model(), copy_through_torch(saved_model.state_dict()))
    assert_same_outputs(loaded_model, saved_model)


@pytest.mark.parametrize(("name", "message"), [("absent", "no module of that name"), ("body.1", "that is a ReLU")])
def test_mismatched_entry_leaves_model_unchanged(name, message):
    state_dict = convert(Model()).state_dict()
    state_dict.update(MomentPool2d(2).state_dict(prefix=f"{name}."))
    model = Model()
    with pytest.raises(ValueError, match=message):
        load_converted_state_dict(model, state_dict)
    assert type(model.body[2]) is nn.MaxPool2d


@pytest.mark.parametrize("options", [{"method": "stochastic"}, {"mode": "expected"}, {"eval_mode": "sample"}], ids=str)
@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("strength", [0, 0.3])
def test_different_method_or_mode_is_rejected(options, strict, strength):
    model = convert(Model(), strength=strength)
    with pytest.raises(RuntimeError, match=r"'body\.2': the state dict has method.*load_converted_state_dict"):
        model.load_state_dict(convert(Model(), **options).state_dict(), strict=strict)
    assert model.body[2].strength == strength


def test_strength_0_is_loaded_from_metadata():
    model = convert(Model())
    model.load_state_dict(copy_through_torch(convert(Model(), strength=0).state_dict()))
    assert model.body[2].strength == 0


@pytest.mark.parametrize("options", CONVERT_OPTIONS, ids=str)
@pytest.mark.parametrize("weights", [[469, 133, 101, 109, 378], [1] * 1000], ids=["weighted", "many"])
def test_averaged_state_dict_loads(options, weights):
    saved_model = convert(Model(), **options)
    averaged = average_state_dicts([saved_model.state_dict()] * len(weights), weights)
    loaded_model = load_converted_state_dict(Model(), averaged)
    torch.testing.assert_close(loaded_model.state_dict(), saved_model.state_dict(), rtol=1e-4, atol=0)


def test_average_of_different_strengths_loads():
    pool = MomentPool2d(2)
    state_dicts = [MomentPool2d(2, strength=strength).state_dict() for strength in (0.25, 0.75)]
    pool.load_state_dict(average_state_dicts(state_dicts, weights=[1, 1]))
    assert pool.strength == 0.5


def test_average_of_different_methods_is_rejected():
    state_dicts = [convert(Model(), method=method).state_dict() for method in ("moment", "stochastic")]
    with pytest.raises(ValueError, match="cannot be averaged"):
        load_converted_state_dict(Model(), average_state_dicts(state_dicts, weights=[99, 1]))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_cast_state_dict_loads(dtype):
    pool = MomentPool2d(2, strength=0.3)
    pool.load_state_dict({key: tensor.to(dtype) for key, tensor in pool.state_dict().items()})
    assert pool.strength == pytest.approx(0.3, abs=1e-7)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        (STRENGTH_KEY, torch.tensor(0.25), "must be 0 or 1"),
        (STRENGTH_KEY, torch.tensor(1.001), "must be from 0 to 1"),
        (STRENGTH_KEY, torch.tensor(-0.1), "must be from 0 to 1"),
        (STRENGTH_KEY, torch.tensor(torch.nan), "must be from 0 to 1"),
        (STRENGTH_KEY, torch.ones(2), r"got shape \(2,\)"),
        (STRENGTH_KEY, "1", "got str"),
        (CONFIG_KEY, torch.zeros(4), "integer codes"),
        (CONFIG_KEY, torch.tensor([2.0, 3, 3, 1]), "integer codes"),
    ],
)
def test_invalid_entry_is_rejected(key, value, message):
    pool = MomentPool2d(2, eval_mode="nearest")
    with pytest.raises(RuntimeError, match=message):
        pool.load_state_dict({**pool.state_dict(), key: value})
    assert pool.strength == 1


def test_in_place_write_is_loaded():
    pool = MomentPool2d(2)
    pool.state_dict()[STRENGTH_KEY].data.fill_(0.3)
    assert_same_outputs(pool, MomentPool2d(2, strength=0.3))


def test_invalid_in_place_write_raises_until_valid_load():
    pool = MomentPool2d(2, strength=0.5)
    state_dict = pool.state_dict()
    for tensor in state_dict.values():
        tensor *= 3
    with pytest.raises(ValueError, match="integer codes"):
        pool(torch.rand(1, 4, 4))
    pool.load_state_dict({key: tensor / 3 for key, tensor in state_dict.items()})
    assert pool.strength == 0.5


def test_functional_call_does_not_modify_strength():
    pool = MomentPool2d(2, strength=0.3).eval()
    other_pool = MomentPool2d(2, strength=0.8).eval()
    x = torch.rand(1, 4, 4)
    actual = torch.func.functional_call(pool, copy.deepcopy(other_pool.state_dict()), x)
    assert torch.equal(actual, other_pool(x))
    assert pool.strength == 0.3
