"""`convert(calls=True)` on the different ways in which a model can call max pooling."""

import copy
import functools
import importlib
import pickle
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.functional import max_pool2d as aliased_max_pool
from torch.utils.checkpoint import checkpoint

from momentpool import convert, set_strength
from momentpool.functional import adaptive_moment_pool2d, moment_pool2d

pytestmark = pytest.mark.filterwarnings("error:convert")


class DirectCall(nn.Module):
    def forward(self, x):
        return F.max_pool2d(x, 2)


class KeywordCall(nn.Module):
    def forward(self, x, *, size=2):
        return torch.nn.functional.max_pool2d(input=x, kernel_size=size, stride=size, return_indices=True)[0]


class TorchNamespaceCall(nn.Module):
    def forward(self, x):
        return torch.max_pool2d(x, [2, 2])


class AliasInComprehension(nn.Module):
    def forward(self, x):
        pool = aliased_max_pool
        return next(iter([pool(tensor, 2) for tensor in [x]]))


class LocalTorchImport(nn.Module):
    def forward(self, x):
        import torch.nn.functional as functional

        return functional.max_pool2d_with_indices(x, 2)[0]


def downsample_tensor(x, size=2):
    return F.max_pool2d(x, size)


class HelperFunctionCall(nn.Module):
    def forward(self, x):
        return downsample_tensor(x)


class DecoratedAndStaticMethods(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Identity())
        self.__size = 2  # a mangled name

    @staticmethod
    def downsample(x, size):
        return F.max_pool2d(x, size)

    @torch.enable_grad()
    def forward(self, x):
        x = super().forward(x)
        return self.downsample(x, self.__size) if self.training else F.max_pool2d(x, self.__size)


class SuperCall(DirectCall):
    def forward(self, x):
        return super().forward(x)


class PoolSubclassCall(nn.MaxPool2d):
    def __init__(self):
        super().__init__(2)

    def forward(self, x):
        return F.max_pool2d(x, self.kernel_size, self.stride, (0, 0), self.dilation, self.ceil_mode)


for_each_call_style = pytest.mark.parametrize(
    "module_class",
    [
        DirectCall,
        KeywordCall,
        TorchNamespaceCall,
        AliasInComprehension,
        LocalTorchImport,
        HelperFunctionCall,
        DecoratedAndStaticMethods,
        SuperCall,
        PoolSubclassCall,
    ],
)


def assert_converted(module, strength=1.0):
    """Assert that `module` computes 2x2 moment pooling at `strength`, in training and in evaluation."""
    x = torch.rand(2, 3, 8, 8)
    for training, mode in [(True, "sample"), (False, "expected")]:
        torch.manual_seed(1)
        actual = module.train(training)(x)
        torch.manual_seed(1)
        torch.testing.assert_close(actual, moment_pool2d(x, 2, mode=mode, strength=strength))


def build_converted_model(module_class):
    return convert(nn.Sequential(module_class()), calls=True, strength=0.5)


@for_each_call_style
def test_calls_are_converted(module_class):
    assert_converted(build_converted_model(module_class), strength=0.5)


@for_each_call_style
def test_copies_keep_class_and_strength(module_class):
    model = build_converted_model(module_class)
    set_strength(model, 0.8)
    for copied_model in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert isinstance(copied_model[0], module_class)
        assert_converted(copied_model, strength=0.8)


@for_each_call_style
def test_other_instances_are_unaffected(module_class):
    other_module = module_class()
    build_converted_model(module_class)
    x = torch.rand(2, 3, 8, 8)
    assert torch.equal(other_module(x), F.max_pool2d(x, 2))


@for_each_call_style
def test_second_conversion_needs_no_calls_option(module_class):
    assert_converted(convert(build_converted_model(module_class)))


@for_each_call_style
def test_unconverted_model_rejects_state_dict(module_class):
    state_dict = build_converted_model(module_class).state_dict()
    with pytest.raises(RuntimeError, match="convert_the_model_before_loading"):
        nn.Sequential(module_class()).load_state_dict(state_dict)


@for_each_call_style
def test_max_method_restores_calls(module_class):
    original = module_class()
    model = convert(build_converted_model(module_class), method="max")
    x = torch.rand(2, 3, 8, 8)
    assert type(model[0]) is module_class
    assert torch.equal(model(x), original(x))
    assert vars(model[0]).keys() == vars(original).keys()
    assert not model.state_dict()


for_each_rewrite_kind = pytest.mark.parametrize(
    "module_class", [DirectCall, HelperFunctionCall, DecoratedAndStaticMethods, SuperCall]
)


@for_each_rewrite_kind
@pytest.mark.slow
def test_compiled_calls_follow_strength(module_class):
    model = convert(module_class(), calls=True, strength=0.5)
    torch.compiler.reset()
    compiled_model = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert_converted(compiled_model, strength=0.5)
    set_strength(model, 0.2)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_converted(compiled_model, strength=0.2)


@for_each_rewrite_kind
@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.slow
def test_converted_calls_export(module_class, strict):
    model = convert(module_class(), calls=True, strength=0.2).eval()
    x = torch.rand(2, 3, 8, 8)
    exported_model = torch.export.export(model, (x,), strict=strict).module()
    torch.testing.assert_close(exported_model(x), model(x))


class CheckpointedClosure(nn.Module):
    def forward(self, x, use_reentrant):
        return checkpoint(lambda x: F.max_pool2d(x * 2, 2).square(), x, use_reentrant=use_reentrant)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointed_closure_recomputes_same_samples(use_reentrant):
    x = (torch.rand(4, 4, 8, 8) + 1).requires_grad_()
    output = convert(CheckpointedClosure(), calls=True)(x, use_reentrant)
    output.sum().backward()
    assert not torch.equal(output, CheckpointedClosure()(x, use_reentrant))
    # The output is quadratic in the selected element, so `grad * x` sums to twice the output in each window.
    torch.testing.assert_close(F.avg_pool2d(x.grad * x, 2) * 4, 2 * output)


class MixedCalls(nn.Module):
    def forward(self, x, stride):
        return {
            "stride_1": F.max_pool2d(x, 3, stride=1, padding=1),
            "global": F.adaptive_max_pool2d(x, 1),
            "variable_stride": F.max_pool2d(x, 3, stride),
            "adaptive": F.adaptive_max_pool2d(x, (2, 3)),
        }


@pytest.fixture
def mixed_calls_model():
    with pytest.warns(UserWarning, match=r"the model \(a call with stride 1.*; global pooling\)"):
        return convert(MixedCalls().eval(), calls=True)


def test_stride_1_and_global_calls_are_skipped(mixed_calls_model):
    x = torch.rand(2, 3, 8, 8)
    with pytest.warns(UserWarning, match=r"skipped a max-pool call in MixedCalls \(a call with stride 1") as caught:
        actual = mixed_calls_model(x, stride=1)
    expected = MixedCalls()(x, stride=1)
    assert caught[0].filename == __file__
    for name in ("stride_1", "global", "variable_stride"):
        assert torch.equal(actual[name], expected[name])


def test_calls_beside_skipped_calls_are_converted(mixed_calls_model):
    x = torch.rand(2, 3, 8, 8)
    actual = mixed_calls_model(x, stride=2)
    assert torch.equal(actual["adaptive"], adaptive_moment_pool2d(x, (2, 3), mode="expected"))
    assert torch.equal(actual["variable_stride"], moment_pool2d(x, 3, 2, mode="expected"))


class AdaptiveCall(nn.Module):
    def forward(self, x):
        return F.adaptive_max_pool2d(x, 2, return_indices=True)


def test_stochastic_method_skips_adaptive_call():
    model = convert(AdaptiveCall(), method="stochastic", calls=True)
    x = torch.rand(2, 3, 8, 8)
    with pytest.warns(UserWarning, match="stochastic pooling has no adaptive form"):
        actual = model(x)
    torch.testing.assert_close(actual, AdaptiveCall()(x), rtol=0, atol=0)


class PartialAttribute(nn.Module):
    def __init__(self):
        super().__init__()
        self.pool = functools.partial(F.max_pool2d, kernel_size=2)


def downsample_recursively(x, level_count):
    return downsample_recursively(F.max_pool2d(x, 2), level_count - 1) if level_count else x


class RecursiveCall(nn.Module):
    def forward(self, x):
        return downsample_recursively(x, 2)


class GetattrCall(nn.Module):
    def forward(self, x):
        return getattr(F, f"max_pool{x.dim() - 2}d")(x, 2)


class OperatorCall(nn.Module):
    def forward(self, x):
        return torch.ops.aten.max_pool2d(x, 2)


GLOBAL_PARTIAL = functools.partial(F.max_pool2d, kernel_size=2)


class GlobalPartialCall(nn.Module):
    def forward(self, x):
        return GLOBAL_PARTIAL(x)


def build_module_without_source():
    namespace = {"nn": nn, "F": F}
    exec("class Model(nn.Module):\n def forward(self, x): return F.max_pool2d(x, 2)", namespace)
    return namespace["Model"]()


class TorchScriptPool(torch.jit.ScriptModule):
    def __init__(self):
        super().__init__()
        self.define("def forward(self, x):\n    return torch.max_pool2d(x, [2, 2])\n")


for_each_unconvertible_module = pytest.mark.parametrize(
    ("build_module", "calls", "reason"),
    [
        (DirectCall, False, "it calls a max-pool function: pass calls=True"),
        (PartialAttribute, True, "its attribute pool references max pooling"),
        (GetattrCall, True, "forward gets the max-pool function with getattr"),
        (OperatorCall, True, "torch.ops.aten.max_pool2d cannot be resolved statically"),
        (GlobalPartialCall, True, "GLOBAL_PARTIAL references max pooling"),
        (build_module_without_source, True, "the source of forward cannot be read"),
        (TorchScriptPool, True, "scripted, traced or exported"),
        (lambda: torch.fx.symbolic_trace(DirectCall()), True, "scripted, traced or exported"),
        (lambda: nn.FractionalMaxPool2d(2, 2), True, "fractional pooling"),
    ],
)


@for_each_unconvertible_module
def test_warning_gives_skip_reason(build_module, calls, reason):
    with pytest.warns(UserWarning, match=rf"1 \(.*{reason}"):
        convert(nn.Sequential(nn.MaxPool2d(2), build_module()), calls=calls)


@for_each_unconvertible_module
def test_empty_conversion_error_gives_skip_reason(build_module, calls, reason):
    with pytest.raises(ValueError, match=f"nothing to convert.*{reason}"):
        convert(build_module(), calls=calls)


def test_recursive_function_is_reported():
    with pytest.warns(UserWarning, match="downsample_recursively is recursive"):
        convert(RecursiveCall(), calls=True)


def test_annotations_are_not_evaluated():
    class AnnotatedCall(nn.Module):
        def forward(self, x: OnlyForTypeCheckers):  # noqa: F821
            return F.max_pool2d(x, 2)

    assert_converted(convert(AnnotatedCall(), calls=True))


# Python stores only the first small integer of a function in `co_consts`, so edit the first and a later one.
@pytest.mark.parametrize("preceding_arguments", ["", "4, "])
def test_source_edited_after_import_is_rejected(tmp_path, monkeypatch, preceding_arguments):
    source = "import torch\nclass Model(torch.nn.Module):\n def forward(self, x): return torch.max_pool2d(x, {}{})\n"
    path = tmp_path / f"edited_model_{len(preceding_arguments)}.py"
    path.write_text(source.format(preceding_arguments, 2))
    monkeypatch.syspath_prepend(tmp_path)
    model = importlib.import_module(path.stem).Model()
    path.write_text(source.format(preceding_arguments, 3))
    with pytest.raises(ValueError, match="has changed since it was imported"):
        convert(model, calls=True)


class SubmoduleWithFunctionName(nn.Module):
    def __init__(self):
        super().__init__()
        self.max_pool2d = nn.MaxPool2d(2)

    def forward(self, x):
        return self.max_pool2d(x)


def test_submodule_with_function_name_is_not_rewritten():
    model = convert(SubmoduleWithFunctionName(), calls=True)
    assert_converted(model)
    assert type(model) is SubmoduleWithFunctionName


def test_names_option_limits_call_conversion():
    with warnings.catch_warnings(action="error"):
        model = convert(nn.Sequential(DirectCall(), DirectCall()), calls=True, names="1")
    assert type(model[0]) is DirectCall
    assert_converted(model[1])


def test_pickle_references_stable_function_name():
    pickled_model = pickle.dumps(convert(DirectCall(), calls=True), protocol=2)
    assert b"momentpool._convert.calls\nblank_module" in pickled_model
