"""`convert(fuse=True)` finds the blocks of a model, and changes nothing that other code can observe."""

import copy
import runpy
from collections import OrderedDict
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from fusion_helpers import (
    WITH_NORM,
    WITH_RELU,
    assert_same_step,
    build_block,
    convert_fused_and_unfused,
    make_images,
    run_step,
)
from torch import nn

from momentpool import (
    AdaptiveMomentPool2d,
    FusedSequential,
    MomentPool1d,
    MomentPool2d,
    MomentPool3d,
    convert,
    describe_fusion,
)

pytestmark = pytest.mark.filterwarnings("ignore:convert. fuse=True has no effect")


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.bn, self.relu, self.pool = build_block()


class Statements(Layers):
    def forward(self, x):
        x = self.conv(x)
        x = self.bn(x)
        x = self.relu(x)
        x = self.pool(x)
        return x.flatten(1)


class DistinctVariables(Layers):
    def forward(self, x):
        normalized = self.bn(self.conv(x) * 2)
        rectified = F.relu(normalized, inplace=True)
        return self.pool(rectified)


class NestedCalls(Layers):
    def forward(self, x):
        return 2 * self.pool(torch.relu(self.bn(self.conv(x))))


class TensorMethod(Layers):
    def forward(self, x):
        return self.pool(self.bn(self.conv(x)).relu_())


class LoopOverLayers(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(build_block())

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x + 1


class IndexedLayers(LoopOverLayers):
    def forward(self, x):
        return self.layers[3](self.layers[2](self.layers[1](self.layers[0](x))))


class DecoratedInheritedMethod(Layers):
    @torch.enable_grad()
    def embed(self, x):
        return self.pool(self.relu(self.bn(self.conv(x))))

    def forward(self, x):
        return self.embed(x) + 1


class NestedSequential(nn.Sequential):
    def __init__(self):
        conv, bn, relu, pool = build_block()
        super().__init__(nn.Sequential(conv, bn), nn.Identity(), nn.Sequential(relu, pool))


class ReusedVariable(Layers):
    def forward(self, x):
        x = self.bn(self.conv(x))
        x = self.relu(x)
        features = self.pool(x).flatten(1)
        return 2 * features


class NegativeIndices(LoopOverLayers):
    def forward(self, x):
        return self.layers[-1](self.layers[-2](self.layers[-3](self.layers[0](x))))


class AliasedLayers(Statements):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(self.conv, self.bn, self.relu, self.pool)


class LazyHead(Layers):
    head = staticmethod(torch.sin)

    def select_head(self, x):
        self.head = torch.cos
        return x

    def forward(self, x):
        x = self.select_head(x)
        x = self.relu(self.bn(self.conv(x)))
        return self.head(self.pool(x))


class ConditionalPool(Layers):
    def forward(self, x):
        features = self.relu(self.bn(self.conv(x)))
        return self.pool(features) if not self.training else self.conv(x)


class ReadInNextIteration(Layers):
    def forward(self, x):
        outputs = []
        features = self.conv(x)
        for _ in range(2):
            outputs.append(features)
            features = self.relu(self.bn(self.conv(x)))
            pooled = self.pool(features)
        return *outputs, pooled


class DynamicSuper(Statements):
    def forward(self, x):
        return self.pool(F.relu(super(self.__class__, self).forward(x).view(4, 8, 4, 4)))


class ConvBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.bn, _, _ = build_block()

    def forward(self, x):
        x = self.bn(self.conv(x))
        return F.relu(x, inplace=True)


class SkipFromRelu(Layers):
    def forward(self, x):
        x = self.relu(self.bn(self.conv(x)))
        pooled = self.pool(x)
        return pooled, x


class SkipFromNorm(Layers):
    def forward(self, x):
        x = self.bn(self.conv(x))
        pooled = self.pool(F.relu(x))
        return pooled, x


class InplaceReluOnAlias(Layers):
    def forward(self, x):
        x = self.bn(self.conv(x))
        alias = x
        x = self.pool(self.relu(x))
        return x, alias


class ClosureReadsVariable(Layers):
    def forward(self, x):
        def get_features():
            return features

        features = self.relu(self.bn(self.conv(x)))
        pooled = self.pool(features)
        return pooled, get_features()


class AugmentedAssignment(Layers):
    def forward(self, x):
        rectified = F.relu(x)
        pooled = self.pool(rectified)
        rectified += 1
        return self.conv(pooled)


class SharedReluAndPool(Layers):
    def forward(self, x):
        first = self.pool(self.relu(self.bn(self.conv(x))))
        return first, self.relu(self.conv(x)), self.pool(self.conv(x))


class FunctionalPool(Layers):
    def forward(self, x):
        return F.max_pool2d(self.pool(self.relu(self.bn(self.conv(x)))), 2)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    "build_model",
    [
        build_block,
        Statements,
        DistinctVariables,
        NestedCalls,
        TensorMethod,
        LoopOverLayers,
        IndexedLayers,
        DecoratedInheritedMethod,
        NestedSequential,
        SharedReluAndPool,
        ReusedVariable,
        NegativeIndices,
        AliasedLayers,
        LazyHead,
    ],
)
def test_block_is_fused(build_model, training):
    fused_model, unfused_model = convert_fused_and_unfused(build_model().train(training))
    assert list(describe_fusion(fused_model).values()) == [WITH_NORM]
    assert_same_step(fused_model, unfused_model, make_images(), expected_calls=[WITH_NORM])


@pytest.mark.parametrize(
    ("build_model", "expected_calls"),
    [
        (SkipFromRelu, []),
        (SkipFromNorm, [WITH_RELU]),
        (InplaceReluOnAlias, []),
        (ClosureReadsVariable, []),
        (ConditionalPool, []),
        (ReadInNextIteration, []),
        (DynamicSuper, []),
    ],
)
def test_other_readers_get_the_intermediate_tensor(build_model, expected_calls):
    assert_same_step(*convert_fused_and_unfused(build_model()), make_images(), expected_calls)


def test_variable_in_augmented_assignment_is_kept():
    assert_same_step(*convert_fused_and_unfused(AugmentedAssignment()), make_images(), expected_calls=[])


@pytest.mark.parametrize("layer_name", ["bn", "relu", "pool"])
@pytest.mark.parametrize("register_hook", [nn.Module.register_forward_pre_hook, nn.Module.register_forward_hook])
def test_hook_added_later_sees_its_tensor(layer_name, register_hook):
    images = make_images()
    seen_tensors = []
    models = convert_fused_and_unfused(Statements())
    for model in models:
        register_hook(
            model.get_submodule(layer_name), lambda _, inputs, *output: seen_tensors.append(inputs[0].clone())
        )
    assert_same_step(*models, images, expected_calls=[])
    torch.testing.assert_close(*seen_tensors)


@pytest.mark.parametrize("patched_class", [ConvBlock, nn.Sequential, nn.ReLU])
def test_forward_patched_later(monkeypatch, patched_class):
    models = convert_fused_and_unfused(nn.Sequential(ConvBlock(), nn.MaxPool2d(2), nn.ReLU(), nn.MaxPool2d(2)))
    models[0](make_images())
    models[1].load_state_dict(models[0].state_dict())
    original_forward = patched_class.forward
    monkeypatch.setattr(patched_class, "forward", lambda self, x: original_forward(self, x) + 1)
    images = make_images()
    torch.testing.assert_close(*[run_step(model, images) for model in models])


def test_function_mode_sees_relu():
    class LeakyReluMode(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            return F.leaky_relu(args[0]) if function is F.relu else function(*args, **(kwargs or {}))

    with LeakyReluMode():
        assert_same_step(*convert_fused_and_unfused(build_block()), make_images(), expected_calls=[])


def test_default_device_keeps_fusion():
    with torch.device("cpu"):
        assert_same_step(*convert_fused_and_unfused(build_block()), make_images(), expected_calls=[WITH_NORM])


@pytest.mark.parametrize(
    ("original", "edited"), [("x + x.sin()", "x.sin()"), ("x + 1", "x - 1"), ("x - x.sin()", "x.sin() - x")]
)
def test_source_edited_after_import(tmp_path, original, edited):
    source = """
import torch
class Model(torch.nn.Module):
    def forward(self, x):
        x = self.pool(x.relu())
        return {}
"""
    path = tmp_path / "model.py"
    path.write_text(source.format(original))
    model = runpy.run_path(str(path))["Model"]()
    model.pool = nn.MaxPool2d(2)
    path.write_text(source.format(edited))
    images = make_images()
    expected = model(images)
    assert torch.equal(convert(model, strength=0, fuse=True)(images), expected)


def test_copy_keeps_a_derived_class():
    model = convert(build_block(), fuse=True)
    model.__class__ = type("Derived", (type(model),), {})
    assert type(copy.deepcopy(model)) is type(model)


def test_input_may_be_overwritten_before_backward():
    leaf = torch.rand(2, 3, 4, 4, requires_grad=True)
    input = leaf + 1
    output = FusedSequential(nn.ReLU(), MomentPool2d(2, strength=0)).eval()(input)
    input += 1
    output.sum().backward()
    assert leaf.grad.sum() == output.numel()


def test_global_hook_sees_every_module():
    model, _ = convert_fused_and_unfused(build_block())
    seen_modules = []
    with nn.modules.module.register_module_forward_hook(lambda module, *_: seen_modules.append(module)):
        model(make_images())
    assert seen_modules == [*model, model]


def test_hook_on_nested_container_is_called():
    model, _ = convert_fused_and_unfused(NestedSequential())
    outputs = []
    model[0].register_forward_hook(lambda module, inputs, output: outputs.append(output))
    model(make_images())
    assert len(outputs) == 1


def test_fusion_resumes_when_hook_is_removed():
    fused_model, unfused_model = convert_fused_and_unfused(build_block())
    with fused_model[2].register_forward_hook(lambda *_: None):
        assert describe_fusion(fused_model)["3"].startswith("not fused")
    assert_same_step(fused_model, unfused_model, make_images(), expected_calls=[WITH_NORM])


@pytest.mark.parametrize(("stop", "expected_calls"), [(2, []), (3, []), (4, [WITH_NORM])])
def test_slice_of_sequential(stop, expected_calls):
    fused_model, unfused_model = convert_fused_and_unfused(build_block())
    assert_same_step(fused_model[:stop], unfused_model[:stop], make_images(), expected_calls)


def test_inplace_relu_still_overwrites_the_models_input():
    input = torch.randn(2, 3, 4, 4)
    convert(nn.Sequential(nn.ReLU(inplace=True), nn.MaxPool2d(2)), fuse=True)(input)
    assert input.min() == 0


@pytest.mark.parametrize(
    ("index", "build_layer", "expected_calls"),
    [(1, partial(nn.SyncBatchNorm, 8), [WITH_RELU]), (1, partial(nn.GroupNorm, 2, 8), [WITH_RELU]), (2, nn.GELU, [])],
)
def test_layer_replaced_later(index, build_layer, expected_calls):
    models = convert_fused_and_unfused(build_block())
    for model in models:
        model[index] = build_layer().double()
    assert_same_step(*models, make_images(), expected_calls)


@pytest.mark.parametrize(
    "norm_kwargs", [{"momentum": None}, {"affine": False}, {"track_running_stats": False}, {"eps": 0.1}], ids=str
)
def test_batch_norm_options(norm_kwargs):
    model = build_block()
    model[1] = nn.BatchNorm2d(8, **norm_kwargs)
    models = convert_fused_and_unfused(model)
    for training in (True, True, False):
        assert_same_step(*[model.train(training) for model in models], make_images(), expected_calls=[WITH_NORM])


def test_lazy_batch_norm():
    model = convert(nn.Sequential(nn.LazyBatchNorm2d(), nn.ReLU(), nn.MaxPool2d(2)), fuse=True)
    model(torch.randn(2, 3, 4, 4))
    assert describe_fusion(model) == {"2": WITH_NORM}


def test_batch_norm_shared_with_an_unfused_call():
    models = convert_fused_and_unfused(build_block())
    images = make_images()
    results = [run_step(model, images, lambda x, model=model: (model[:2](x), model(x))) for model in models]
    torch.testing.assert_close(*results)


def test_wrong_batch_norm_rank_raises_torchs_error():
    with pytest.raises(ValueError, match="expected 2D or 3D input"):
        FusedSequential(nn.BatchNorm1d(3), nn.ReLU(), MomentPool2d(2))(torch.randn(2, 3, 4, 4))


@pytest.mark.parametrize(
    ("norm_class", "pool", "shape"),
    [
        (nn.BatchNorm1d, MomentPool1d(2), (4, 3, 9)),
        (nn.BatchNorm3d, MomentPool3d(2, strength=0.5), (4, 3, 4, 4, 4)),
        (nn.BatchNorm2d, AdaptiveMomentPool2d(3), (4, 3, 7, 8)),
    ],
)
def test_fused_sequential(norm_class, pool, shape):
    containers = (FusedSequential, nn.Sequential)
    models = [container(OrderedDict(bn=norm_class(3), relu=nn.ReLU(), pool=pool)).double() for container in containers]
    assert_same_step(*models, torch.randn(shape, dtype=torch.float64), expected_calls=[WITH_NORM])


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_output_keeps_the_memory_format(memory_format):
    models = convert_fused_and_unfused(build_block())
    images = make_images().contiguous(memory_format=memory_format)
    assert len({model(images).stride() for model in models}) == 1


def test_autocast():
    fused_model, unfused_model = [model.float() for model in convert_fused_and_unfused(build_block(), strength=0)]
    images = make_images().float()
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(fused_model(images), unfused_model(images))
    torch.testing.assert_close(fused_model.state_dict(), unfused_model.state_dict())


def test_names_and_repr_are_unchanged():
    fused_model, unfused_model = convert_fused_and_unfused(Statements())
    assert repr(fused_model) == repr(unfused_model)
    assert list(fused_model.state_dict()) == list(unfused_model.state_dict())
    assert isinstance(fused_model, Statements)


@pytest.mark.parametrize("kwargs", [{"method": "max"}, {}], ids=str)
@pytest.mark.parametrize("build_model", [build_block, Statements])
def test_converting_again_undoes_fusion(build_model, kwargs):
    model = convert(convert(build_model(), fuse=True), **kwargs)
    assert type(model) is type(build_model())


def test_converted_calls_run_unfused():
    fused_model, unfused_model = convert_fused_and_unfused(FunctionalPool(), calls=True)
    assert "calls a pooling function" in describe_fusion(fused_model)[""]
    assert_same_step(fused_model, unfused_model, make_images(), expected_calls=[])


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (build_block(), "not fused: it is not converted"),
        (convert(build_block()), "not fused: call convert with fuse=True"),
        (FusedSequential(nn.ReLU(), MomentPool2d(2, return_indices=True)), "not fused: it returns indices"),
        (FusedSequential(nn.ReLU(), MomentPool2d(2)), WITH_RELU),
    ],
)
def test_describe_fusion(model, expected):
    assert list(describe_fusion(model).values()) == [expected]


def test_warns_if_nothing_is_fused():
    with pytest.warns(UserWarning, match=r"fuse=True has no effect on pool \(no call applies it directly"):
        convert(SkipFromRelu(), fuse=True)


def test_training_converges_like_unfused():
    """Both models learn which quadrant of an image is brightest, along the same loss curve."""
    images = torch.randn(128, 3, 8, 8)
    labels = F.avg_pool2d(images.mean(1), 4).flatten(1).argmax(1)
    model = nn.Sequential(*build_block(), nn.Flatten(), nn.Linear(8 * 3 * 3, 4))
    loss_curves = []
    for converted_model in convert_fused_and_unfused(model):
        optimizer = torch.optim.SGD(converted_model.float().parameters(), lr=0.05, momentum=0.9)
        torch.manual_seed(0)
        losses = []
        for _ in range(150):
            optimizer.zero_grad()
            loss = F.cross_entropy(converted_model(images), labels)
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        loss_curves.append(torch.tensor(losses))
    fused_losses, unfused_losses = loss_curves
    assert fused_losses[-10:].mean() < 0.2 * fused_losses[0]
    torch.testing.assert_close(fused_losses, unfused_losses, rtol=0, atol=0.02)
