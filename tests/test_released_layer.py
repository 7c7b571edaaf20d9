"""Pickles, state dicts, traces and seeds from earlier releases reproduce their recorded outputs."""

import importlib
import pickle

import pytest
import torch
from safetensors.torch import load_file

from momentpool import convert, functional, load_converted_state_dict

for_each_phase = pytest.mark.parametrize("phase", ["train", "eval"])


def assert_recorded_output_and_gradient(model, directory, phase):
    recorded = load_file(directory / "layer.safetensors")
    x = recorded["input"].requires_grad_()
    torch.manual_seed(1)
    output = model(x)
    output.sum().backward()
    torch.testing.assert_close(output, recorded[f"output.{phase}"])
    torch.testing.assert_close(x.grad, recorded[f"gradient.{phase}"])


@for_each_phase
def test_released_pickle_reproduces_outputs(released_directory, phase):
    model = torch.load(released_directory / "whole-model.pt", weights_only=False)
    assert_recorded_output_and_gradient(model.train(phase == "train"), released_directory, phase)


@for_each_phase
def test_released_trace_reproduces_outputs(released_directory, phase):
    # Stored traces depend on the operators' schemas. PyTorch 2.16 made `torch.jit.load` private.
    from torch.jit._serialization import load as load_trace

    assert_recorded_output_and_gradient(load_trace(released_directory / f"trace-{phase}.pt"), released_directory, phase)


SLIDING_WINDOW = {"kernel_size": 3, "stride": 2, "padding": 1}
ADAPTIVE_WINDOW = {"output_size": 3}


@pytest.mark.parametrize(
    ("function", "ndim", "window_kwargs"),
    [
        (functional.moment_pool1d, 1, SLIDING_WINDOW),
        (functional.moment_pool2d, 2, SLIDING_WINDOW),
        (functional.moment_pool3d, 3, SLIDING_WINDOW),
        (functional.stochastic_pool1d, 1, SLIDING_WINDOW),
        (functional.stochastic_pool2d, 2, SLIDING_WINDOW),
        (functional.stochastic_pool3d, 3, SLIDING_WINDOW),
        (functional.adaptive_moment_pool1d, 1, ADAPTIVE_WINDOW),
        (functional.adaptive_moment_pool2d, 2, ADAPTIVE_WINDOW),
        (functional.adaptive_moment_pool3d, 3, ADAPTIVE_WINDOW),
    ],
)
def test_seed_reproduces_released_indices(released_directory, backend, function, ndim, window_kwargs):
    recorded = load_file(released_directory / "layer.safetensors")
    _, indices = backend(function, recorded[f"cells.{ndim}"], **window_kwargs, return_indices=True, seed=2016)
    assert torch.equal(indices, recorded[f"picks.{function.__name__}"])


def assert_recorded_outputs(model, directory, name):
    recorded = load_file(directory / "outputs.safetensors")
    for phase in ("eval", "train"):
        torch.manual_seed(1)
        actual = model.train(phase == "train")(recorded["input"])
        torch.testing.assert_close(actual, recorded[f"{name}.{phase}"])


def build_unconverted_model(name):
    source_module = importlib.import_module("converted_net")
    return source_module.Calls() if name == "calls" else source_module.build_modules()


def read_state_dict(directory, name):
    return torch.load(directory / f"{name}-state.pt")


@pytest.mark.parametrize("name", ["moment", "calls"])
class TestLegacyPickle:
    """Pickles from the release that stored the strength in a buffer."""

    @pytest.fixture
    def model(self, converted_models_directory, name):
        return torch.load(converted_models_directory / f"{name}-pickle.pt", weights_only=False)

    def test_reproduces_outputs(self, model, converted_models_directory, name):
        assert_recorded_outputs(model, converted_models_directory, name)

    def test_has_no_strength_buffer(self, model):
        assert not [key for key, _ in model.named_buffers() if "momentpool" in key]

    def test_pickle_round_trip(self, model, converted_models_directory, name):
        assert_recorded_outputs(pickle.loads(pickle.dumps(model)), converted_models_directory, name)

    def test_state_dict_round_trip(self, model, converted_models_directory, name):
        loaded_model = load_converted_state_dict(build_unconverted_model(name), model.state_dict())
        assert_recorded_outputs(loaded_model, converted_models_directory, name)


@pytest.mark.parametrize(("name", "method"), [("moment", "moment"), ("stochastic", "stochastic"), ("zero", "moment")])
def test_legacy_state_dict_loads_into_converted_model(converted_models_directory, name, method):
    model = convert(build_unconverted_model(name), method=method, names=["3", "4"])
    model.load_state_dict(read_state_dict(converted_models_directory, name))
    assert_recorded_outputs(model, converted_models_directory, name)


@pytest.mark.parametrize("name", ["moment", "calls"])
def test_legacy_state_dict_loads_into_unconverted_model(converted_models_directory, name):
    with pytest.warns(UserWarning, match="does not record the method"):
        model = load_converted_state_dict(
            build_unconverted_model(name), read_state_dict(converted_models_directory, name)
        )
    assert_recorded_outputs(model, converted_models_directory, name)


def test_legacy_state_dict_restores_global_calls(converted_models_directory):
    with pytest.warns(UserWarning, match="global pooling"):
        model = convert(build_unconverted_model("calls"), calls=True)
    with pytest.raises(RuntimeError, match=r"Unexpected key.*head\.momentpool_strength"):
        model.load_state_dict(read_state_dict(converted_models_directory, "calls"))
    with pytest.warns(UserWarning, match=r"modes of \['head'\]"):
        load_converted_state_dict(model, read_state_dict(converted_models_directory, "calls"))
    assert_recorded_outputs(model, converted_models_directory, "calls")
