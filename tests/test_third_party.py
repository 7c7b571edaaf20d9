"""Converted models in the tools that save, load, average, wrap and quantize them."""

import copy
import functools

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch import nn
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from momentpool import MomentPool2d, convert, load_converted_state_dict, set_strength

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:convert")]


def build_model():
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(4, 4, 3))


def assert_same_outputs(actual, expected):
    x = torch.randn(2, 3, 16, 16)
    torch.testing.assert_close(actual.eval()(x), expected.eval()(x))


@pytest.fixture
def resnet():
    from transformers import ResNetConfig, ResNetModel

    return ResNetModel(ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1], layer_type="basic"))


def create_converting_subclass(model_class, **settings):
    """Return a subclass that calls `convert` in its constructor, as `from_pretrained` requires."""

    class ConvertedResNet(model_class):
        def __init__(self, config):
            super().__init__(config)
            convert(self, **settings)

    return ConvertedResNet


@pytest.mark.parametrize("settings", [{"strength": 0}, {}, {"method": "stochastic", "strength": 0.6}], ids=str)
def test_transformers_round_trip(resnet, tmp_path, settings):
    convert(resnet, **settings).save_pretrained(tmp_path)
    loaded_model = type(resnet).from_pretrained(tmp_path, use_kernels=False)
    load_converted_state_dict(loaded_model, load_file(tmp_path / "model.safetensors"))
    assert_same_outputs(loaded_model, resnet)


@pytest.mark.parametrize("strength", [0, 0.3])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_transformers_unconverted_checkpoint_keeps_strength(resnet, tmp_path, strength, dtype):
    resnet.save_pretrained(tmp_path)
    model_class = create_converting_subclass(type(resnet), strength=strength)
    loaded_model = model_class.from_pretrained(tmp_path, dtype=dtype, use_kernels=False)
    assert loaded_model.embedder.pooler.strength == strength


@pytest.mark.parametrize("device_map", [None, "cpu"])
def test_transformers_loads_stored_strength(resnet, tmp_path, device_map):
    convert(resnet, strength=0.6).save_pretrained(tmp_path)
    model_class = create_converting_subclass(type(resnet))
    loaded_model = model_class.from_pretrained(tmp_path, device_map=device_map, use_kernels=False)
    assert_same_outputs(loaded_model, resnet)
    assert not [key for key, _ in loaded_model.named_buffers() if "momentpool" in key]


def test_transformers_rejects_different_method(resnet, tmp_path):
    convert(resnet, method="stochastic").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="method='stochastic'"):
        create_converting_subclass(type(resnet)).from_pretrained(tmp_path, use_kernels=False)


@pytest.mark.parametrize("device_map", [None, {"": "cpu"}, {"0": "cpu", "1": "cpu", "2": "cpu", "3": "disk"}], ids=str)
def test_accelerate_loads_stored_strength(tmp_path, device_map):
    from accelerate import load_checkpoint_and_dispatch

    saved_model = convert(build_model(), strength=0.6)
    torch.save(saved_model.state_dict(), tmp_path / "model.bin")
    model = convert(build_model())
    load_checkpoint_and_dispatch(
        model, str(tmp_path / "model.bin"), device_map=device_map, offload_folder=tmp_path / "offload"
    )
    assert_same_outputs(model, saved_model)


def test_dcp_loads_unconverted_weights_at_strength_0(tmp_path):
    saved_model = build_model()
    dcp.save(saved_model.state_dict(), checkpoint_id=tmp_path, no_dist=True)
    model = convert(build_model(), strength=0)
    dcp.load(model.state_dict(), checkpoint_id=tmp_path, no_dist=True)
    assert_same_outputs(model, saved_model)


def test_dcp_in_place_load_rejects_different_method(tmp_path):
    dcp.save(convert(build_model(), method="stochastic").state_dict(), checkpoint_id=tmp_path, no_dist=True)
    model = convert(build_model())
    dcp.load(model.state_dict(), checkpoint_id=tmp_path, no_dist=True)
    with pytest.raises(ValueError, match="method='stochastic'"):
        model(torch.rand(1, 3, 16, 16))


@pytest.fixture
def process_group():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.parametrize(
    "wrap_model", [nn.parallel.DistributedDataParallel, functools.partial(torch.compile, backend="eager")]
)
@pytest.mark.usefixtures("process_group")
def test_dcp_round_trip_of_wrapped_model(tmp_path, wrap_model):
    saved_model = wrap_model(convert(build_model(), strength=0.6))
    dcp.save(get_model_state_dict(saved_model), checkpoint_id=tmp_path)
    model = wrap_model(convert(build_model()))
    state_dict = get_model_state_dict(model)
    dcp.load(state_dict, checkpoint_id=tmp_path)
    set_model_state_dict(model, state_dict)
    assert_same_outputs(model, saved_model)


@pytest.mark.usefixtures("process_group")
def test_ddp_at_strength_0_consumes_no_random_numbers(default_backend):
    model = convert(nn.Sequential(build_model(), nn.BatchNorm2d(4)), strength=0).to(default_backend.device)
    model = nn.parallel.DistributedDataParallel(model)
    x = torch.rand(2, 3, 16, 16, device=default_backend.device)
    get_rng_state = torch.cuda.get_rng_state if x.is_cuda else torch.get_rng_state
    expected = get_rng_state()
    for _ in range(2):
        model(x).sum().backward()
    assert torch.equal(get_rng_state(), expected)


class ScaledPool(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(3, 1, 1))
        self.pool = nn.MaxPool2d(2)

    def forward(self, x):
        return nn.functional.max_pool2d(self.pool(x * self.gain), 2)


@pytest.mark.parametrize("strength", [0, 0.5])
def test_opacus_per_sample_gradients(strength):
    from opacus import GradSampleModule

    block = convert(ScaledPool(), strength=strength, mode="expected", calls=True)
    x = torch.rand(2, 3, 8, 8)
    expected = torch.stack([torch.autograd.grad(block(image).sum(), block.gain)[0] for image in x])
    wrapped_model = GradSampleModule(nn.Sequential(block), loss_reduction="sum")
    wrapped_model(x).sum().backward()
    torch.testing.assert_close(block.gain.grad_sample, expected)


@pytest.mark.parametrize("library", ["torch", "timm"])
def test_ema_follows_strength_ramp(library):
    from timm.utils import ModelEmaV3

    model = convert(build_model(), strength=0)
    if library == "torch":
        ema = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.9), use_buffers=True)
        update_ema = ema.update_parameters
    else:
        ema = ModelEmaV3(model, decay=0.9)
        update_ema = ema.update
    for step in range(21):
        strength = min(step / 10, 1)
        set_strength(model, strength)
        set_strength(ema, strength)
        update_ema(model)
    assert ema.module[2].strength == 1
    assert_same_outputs(ema, model)


@pytest.mark.parametrize("return_indices", [False, True])
def test_exported_model_switches_training_mode(return_indices):
    from torchao.quantization.pt2e import move_exported_model_to_eval, move_exported_model_to_train

    pool = MomentPool2d(2, strength=0.5, return_indices=return_indices)
    x = torch.rand(2, 3, 16, 16)
    exported_model = torch.export.export(pool, (x,)).module()
    for _ in range(2):
        torch.testing.assert_close(move_exported_model_to_eval(exported_model)(x), pool.eval()(x))
        first_output = move_exported_model_to_train(exported_model)(x)
        second_output = move_exported_model_to_train(exported_model)(x)
        assert not torch.equal(first_output[0], second_output[0])


@pytest.mark.parametrize("method", ["moment", "stochastic"])
@pytest.mark.parametrize("target", ["x86", "xnnpack"])
def test_qat_deployed_model_is_deterministic(target, method):
    from torchao.quantization.pt2e import move_exported_model_to_eval
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_qat_pt2e
    from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86
    from torchao.testing.pt2e import _xnnpack_quantizer as xnnpack

    model = convert(build_model(), method=method)
    x = torch.rand(8, 3, 16, 16)
    if target == "x86":
        quantizer = x86.X86InductorQuantizer().set_global(x86.get_default_x86_inductor_quantization_config(is_qat=True))
    else:
        quantizer = xnnpack.XNNPACKQuantizer().set_global(xnnpack.get_symmetric_quantization_config(is_qat=True))
    exported_model = torch.export.export(copy.deepcopy(model), (x,)).module()
    prepared_model = prepare_qat_pt2e(exported_model, quantizer)
    prepared_model(x).sum().backward()
    deployed_model = move_exported_model_to_eval(convert_pt2e(prepared_model))
    assert torch.equal(deployed_model(x), deployed_model(x))
    torch.testing.assert_close(deployed_model(x), model.eval()(x), rtol=0, atol=0.03)
