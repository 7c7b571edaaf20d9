"""Fused models with compilers, exporters, checkpointing, pickling and published architectures."""

import copy
import io

import pytest
import torch
from fusion_helpers import (
    WITH_NORM,
    WITH_RELU,
    assert_same_step,
    build_block,
    convert_fused_and_unfused,
    make_images,
    run_step,
)
from subprocesses import TORCHRUN_TWO_RANKS, run_script
from test_fused_models import DecoratedInheritedMethod, NestedSequential, Statements
from torch.utils.checkpoint import checkpoint

from momentpool import convert, describe_fusion, load_converted_state_dict, set_strength

pytestmark = pytest.mark.filterwarnings("ignore:convert. skipped")

MODEL_BUILDERS = [build_block, Statements]


def pickle_and_load(model):
    buffer = io.BytesIO()
    torch.save(model, buffer)
    buffer.seek(0)
    return torch.load(buffer, weights_only=False)


def compile_and_record(model, operators):
    """Compile `model` through AOTAutograd, and append the operators of each graph to `operators`."""
    from torch._dynamo.backends.common import aot_autograd

    def record_graph(graph, example_inputs):
        operators.append({str(node.target) for node in graph.graph.nodes})
        return graph

    torch.compiler.reset()
    return torch.compile(model, backend=aot_autograd(fw_compiler=record_graph), fullgraph=True)


@pytest.mark.parametrize("copy_model", [copy.deepcopy, pickle_and_load])
@pytest.mark.parametrize("build_model", MODEL_BUILDERS)
def test_copy_stays_fused(build_model, copy_model):
    fused_model, unfused_model = convert_fused_and_unfused(build_model())
    assert_same_step(copy_model(fused_model), unfused_model, make_images(), expected_calls=[WITH_NORM])


def test_load_converted_state_dict_keeps_fusion():
    saved_model = convert(Statements().double(), method="stochastic", strength=0.5)
    model = load_converted_state_dict(convert(Statements().double(), fuse=True), saved_model.state_dict())
    assert_same_step(model, saved_model, make_images(), expected_calls=[WITH_NORM])


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_activation_checkpointing(use_reentrant):
    images = make_images().requires_grad_()
    results = [
        run_step(model, images, lambda x, model=model: checkpoint(model, x, use_reentrant=use_reentrant))
        for model in convert_fused_and_unfused(Statements())
    ]
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("build_model", [*MODEL_BUILDERS, NestedSequential, DecoratedInheritedMethod])
@pytest.mark.slow
def test_compile_records_the_fused_operator(build_model):
    fused_model, unfused_model = convert_fused_and_unfused(build_model())
    operators = []
    compiled_model = compile_and_record(fused_model, operators)
    images = make_images()
    for strength in (0.25, 1.0):
        for model in (fused_model, unfused_model):
            set_strength(model, strength)
        torch.testing.assert_close(run_step(fused_model, images, compiled_model), run_step(unfused_model, images))
    forward_operators, backward_operators = operators  # so the new strength caused no recompilation
    assert "momentpool.fused_pool.default" in forward_operators
    assert "momentpool.fused_pool_backward.default" in backward_operators


@pytest.mark.parametrize("is_grad_enabled", [False, True])
@pytest.mark.slow
def test_compile_in_evaluation(is_grad_enabled):
    fused_model, unfused_model = convert_fused_and_unfused(Statements().eval())
    images = make_images()
    with torch.set_grad_enabled(is_grad_enabled):
        torch.testing.assert_close(compile_and_record(fused_model, [])(images), unfused_model(images))


@pytest.mark.slow
def test_inductor_with_dynamic_shapes():
    fused_model, unfused_model = convert_fused_and_unfused(Statements(), strength=0)
    torch.compiler.reset()
    compiled_model = torch.compile(fused_model, dynamic=True, fullgraph=True)
    for images in (make_images(10), make_images(13)):
        torch.testing.assert_close(run_step(fused_model, images, compiled_model), run_step(unfused_model, images))


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("build_model", MODEL_BUILDERS)
@pytest.mark.slow
def test_export_gives_the_unfused_graph(build_model, strict):
    images = make_images()
    programs = [
        torch.export.export(model.eval(), (images,), strict=strict)
        for model in convert_fused_and_unfused(build_model())
    ]
    fused_targets, unfused_targets = [[node.target for node in program.graph.nodes] for program in programs]
    assert fused_targets == unfused_targets


@pytest.mark.slow
def test_onnx_export():
    pytest.importorskip("onnxruntime")
    model = convert(Statements(), fuse=True).eval()
    images = make_images().float()
    (actual,) = torch.onnx.export(model, (images,), verbose=False)(images)
    torch.testing.assert_close(actual, model(images).detach())


@pytest.mark.parametrize("build_model", MODEL_BUILDERS)
def test_symbolic_trace(build_model):
    graphs = [torch.fx.symbolic_trace(model).graph for model in convert_fused_and_unfused(build_model())]
    fused_targets, unfused_targets = [[node.target for node in graph.nodes] for graph in graphs]
    assert fused_targets == unfused_targets


def test_per_sample_gradients():
    images = make_images()
    gradients = [
        torch.vmap(torch.func.grad(lambda image, model=model: model(image[None]).sum()))(images)
        for model in convert_fused_and_unfused(Statements().eval())
    ]
    torch.testing.assert_close(*gradients)


@pytest.mark.slow
def test_ddp(tmp_path):
    body = """
import copy
from torch import nn
from momentpool.lab.training.distributed import init_process_group

torch.manual_seed(init_process_group().rank)
block = nn.Sequential(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2)).double()
input = torch.rand(4, 1, 96, 96, dtype=torch.float64)  # large enough to be fused
results = []
for fuse in (True, False):
    model = nn.parallel.DistributedDataParallel(momentpool.convert(copy.deepcopy(block), strength=0, fuse=fuse))
    for _ in range(2):
        model(input).square().sum().backward()
    results.append(([parameter.grad for parameter in model.parameters()], model.state_dict()))
torch.testing.assert_close(*results)
print("passed")
del model  # it references the process group
"""
    assert run_script(tmp_path, body, TORCHRUN_TWO_RANKS).count("passed") == 2


def build_torchvision_model(name, **kwargs):
    return pytest.importorskip("torchvision").models.get_model(name, num_classes=4, **kwargs)


def build_torchvision_features(name):
    return build_torchvision_model(name).features


def build_timm_resnet():
    return pytest.importorskip("timm").create_model("resnet10t", num_classes=4)


def build_transformers_resnet():
    transformers = pytest.importorskip("transformers")
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], return_dict=False)
    return transformers.ResNetModel(config)


@pytest.mark.parametrize(
    ("build_model", "expected_calls"),
    [
        pytest.param(lambda: build_torchvision_model("resnet18"), [WITH_NORM], id="resnet18"),
        pytest.param(lambda: build_torchvision_features("vgg11_bn"), [WITH_NORM] * 5, id="vgg11_bn"),
        pytest.param(lambda: build_torchvision_features("vgg11"), [WITH_RELU] * 5, id="vgg11"),
        pytest.param(lambda: build_torchvision_model("densenet121"), [WITH_NORM], id="densenet121"),
        pytest.param(
            lambda: build_torchvision_model("googlenet", aux_logits=False, init_weights=False),
            [WITH_NORM] * 2,
            id="googlenet",
        ),
        pytest.param(build_timm_resnet, [WITH_NORM], id="timm"),
        pytest.param(build_transformers_resnet, [WITH_NORM], id="transformers"),
    ],
)
@pytest.mark.slow
def test_published_architecture(build_model, expected_calls):
    fused_model, unfused_model = convert_fused_and_unfused(build_model())
    descriptions = describe_fusion(fused_model).values()
    assert [description for description in descriptions if not description.startswith("not")] == expected_calls
    assert_same_step(fused_model, unfused_model, make_images(32), expected_calls)


@pytest.mark.slow
def test_timm_forward_intermediates():
    images = make_images(32)
    features = [
        model.eval().forward_intermediates(images, intermediates_only=True)
        for model in convert_fused_and_unfused(build_timm_resnet())
    ]
    torch.testing.assert_close(*features)
