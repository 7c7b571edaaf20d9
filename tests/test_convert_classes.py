"""`convert(calls=True)` preserves the behavior of a class, and reports the pooling that it skips."""

import abc
import functools
import pickle
import types

import pytest
import torch
import torch.nn.functional as F
from test_convert_calls import assert_converted
from torch import nn

from momentpool import convert
from momentpool.functional import moment_pool2d

pytestmark = pytest.mark.filterwarnings("error:convert")


class StaticLookup(nn.Module):
    @staticmethod
    def downsample(x):
        return F.max_pool2d(x, 2)

    def forward(self, x):
        return type(self).downsample(x) if self.training else self.__class__.downsample(x)


def test_static_method_called_through_type_is_converted():
    assert_converted(convert(StaticLookup(), calls=True, strength=0.5), strength=0.5)


def test_static_method_on_class_is_unconverted():
    model = convert(StaticLookup(), calls=True, strength=0.5)
    x = torch.rand(1, 4, 4)
    assert torch.equal(type(model).downsample(x), F.max_pool2d(x, 2))


@pytest.mark.slow
def test_static_method_compiles():
    model = convert(StaticLookup(), calls=True)
    torch.compiler.reset()
    assert_converted(torch.compile(model, fullgraph=True, backend="aot_eager"))


class ConfigurablePool(nn.Module):
    def __init__(self, size=2):
        super().__init__()
        self.size = size

    def forward(self, x):
        return F.max_pool2d(x, self.size)


def test_converted_class_constructs_original_class():
    converted_class = type(convert(ConfigurablePool(), calls=True))
    with pytest.warns(UserWarning, match="constructs ConfigurablePool with max pooling"):
        model = converted_class(size=3)
    assert type(model) is ConfigurablePool
    assert model.size == 3


REGISTRY = []


class RegisteringMeta(abc.ABCMeta):
    def __init__(cls, *args, **kwargs):
        super().__init__(*args)
        REGISTRY.append(cls)


class RegisteredBase(nn.Module, metaclass=RegisteringMeta):
    def __init_subclass__(cls, *, key):
        cls.key = key
        REGISTRY.append(key)

    def forward(self, x):
        return F.max_pool2d(x, 2)


class RegisteredChild(RegisteredBase, key="child"):
    def forward(self, x):
        return super().forward(x) if self.training else F.max_pool2d(x, 2)


def test_subclass_hooks_do_not_run():
    expected = list(REGISTRY)
    model = pickle.loads(pickle.dumps(convert(RegisteredChild(), calls=True)))
    assert_converted(model)
    assert expected == REGISTRY
    assert model.key == "child"


def test_isinstance_with_abstract_base_class():
    model = convert(RegisteredChild(), calls=True)
    assert not isinstance(RegisteredChild(), type(model))
    assert isinstance(RegisteredChild(), RegisteredBase)


POOLING_FUNCTIONS = {"max": F.max_pool2d, "avg": F.avg_pool2d}
GLOBAL_POOL = nn.MaxPool2d(2)


class Helper:
    def downsample(self, x):
        return F.max_pool2d(x, 2)


class SlottedHelper:
    __slots__ = ("function",)

    def __init__(self):
        self.function = F.max_pool2d


HELPER = Helper()


def add_max_pooling(method):
    @functools.wraps(method)
    def wrapper(self, x):
        return F.max_pool2d(method(self, x), 2)

    return wrapper


@functools.singledispatch
def downsample_by_type(x):
    raise TypeError


@downsample_by_type.register
def _(x: torch.Tensor):
    return F.max_pool2d(x, 2)


class CallViaGlobalDict(nn.Module):
    def forward(self, x):
        return POOLING_FUNCTIONS["max"](x, 2)


class CallViaClassDict(nn.Module):
    functions = types.MappingProxyType({"max": [lambda x: F.max_pool2d(x, 2)]})

    def forward(self, x):
        return self.functions["max"][0](x)


class CallViaAttribute(nn.Module):
    def __init__(self, value):
        super().__init__()
        self.value = value

    def forward(self, x):
        return self.value.downsample(x) or self.value.function(x)


class CallViaInlineModule(nn.Module):
    def forward(self, x):
        return nn.MaxPool2d(2)(x)


class CallViaLocalModule(nn.Module):
    def forward(self, x):
        block = nn.Sequential(nn.ReLU(), nn.MaxPool2d(2))
        return block(x)


class CallViaInlineUserModule(nn.Module):
    def forward(self, x):
        return ConfigurablePool()(x)


class CallViaGlobalModule(nn.Module):
    def forward(self, x):
        return GLOBAL_POOL(x)


class CallViaDecorator(nn.Module):
    @add_max_pooling
    def forward(self, x):
        return x


class CallViaGlobalHelper(nn.Module):
    def forward(self, x):
        return HELPER.downsample(x)


class CallViaNewHelper(nn.Module):
    def forward(self, x):
        return Helper().downsample(x)


class CallViaSingleDispatchMethod(nn.Module):
    @functools.singledispatchmethod
    def forward(self, x):
        raise TypeError

    @forward.register
    def _(self, x: torch.Tensor):
        return F.max_pool2d(x, 2)


class CallViaSingleDispatchFunction(nn.Module):
    def forward(self, x):
        return downsample_by_type(x)


class CallViaClassVariable(StaticLookup):
    def forward(self, x):
        cls = type(self)
        return cls.downsample(x)


class CallViaClassMethod(StaticLookup):
    @classmethod
    def apply_pool(cls, x):
        return cls.downsample(x)


class CallViaLocalImport(nn.Module):
    def forward(self, x):
        from test_convert_calls import downsample_tensor

        return downsample_tensor(x)


class CallViaStoredSelector(nn.Module):
    def __init__(self, selector):
        super().__init__()
        self.selector = selector

    def forward(self, x):
        return getattr(F, self.selector)(x, 2) if isinstance(self.selector, str) else self.selector(2)(x)


@pytest.mark.parametrize(
    ("module", "reason"),
    [
        (CallViaClassVariable(), "cls.downsample cannot be resolved statically"),
        (CallViaClassMethod(), "apply_pool is not a plain method"),
        (CallViaLocalImport(), "imports max pooling from test_convert_calls"),
        (CallViaStoredSelector(nn.MaxPool2d), "attribute selector references"),
        (CallViaStoredSelector("max_pool2d"), "attribute selector references"),
        (CallViaGlobalDict(), "POOLING_FUNCTIONS references max pooling"),
        (CallViaClassDict(), "functions is not a plain method"),
        (CallViaAttribute({"max": F.max_pool2d}), "attribute value references"),
        (CallViaAttribute([nn.MaxPool2d(2)]), "attribute value references"),
        (CallViaAttribute(Helper()), "attribute value references"),
        (CallViaAttribute(SlottedHelper()), "attribute value references"),
        (CallViaAttribute(types.SimpleNamespace(function=F.max_pool2d)), "attribute value references"),
        (CallViaInlineModule(), "constructs a max pool at each call"),
        (CallViaLocalModule(), "constructs a max pool at each call"),
        (CallViaInlineUserModule(), "constructs a max pool at each call"),
        (CallViaGlobalModule(), "GLOBAL_POOL references max pooling"),
        (CallViaDecorator(), "the decorator of forward calls max pooling"),
        (CallViaGlobalHelper(), "HELPER references max pooling"),
        (CallViaNewHelper(), "Helper references max pooling"),
        (CallViaSingleDispatchMethod(), "forward is not a plain method"),
        (CallViaSingleDispatchFunction(), "has a decorator"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_unconvertible_pool_is_reported(module, reason):
    with pytest.warns(UserWarning, match=rf"1 \(.*{reason}"):
        convert(nn.Sequential(nn.MaxPool2d(2), module), calls=True)


class ModelWithBuilderMethod(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = self.build_block()
        self.stages = [self.block]
        self.unused_helper = Helper()

    @classmethod
    def build_block(cls):
        return nn.Sequential(nn.MaxPool2d(2))

    def forward(self, x):
        assert not isinstance(self.block, nn.MaxPool2d | ConfigurablePool)
        return self.stages[0](x)


def test_registered_pools_cause_no_warning():
    assert_converted(convert(ModelWithBuilderMethod(), calls=True))


class InputSizedWindow(nn.Module):
    def forward(self, x):
        return F.max_pool1d(x[0], x[0].size(2)), F.max_pool2d(x[0], kernel_size=x[0].shape[1:])


def test_call_with_input_size_is_global():
    with pytest.raises(ValueError, match=r"nothing to convert.*global pooling"):
        convert(InputSizedWindow(), calls=True)


class VariableWindow(nn.Module):
    def forward(self, x, kernel_size):
        return F.max_pool2d(x, kernel_size)


@pytest.mark.parametrize("kernel_size", [6, (6, 6), (1, 6), torch.Size([6, 1])], ids=str)
def test_variable_input_sized_window_is_global(kernel_size):
    x = torch.rand(2, 3, 6, 6)
    model = convert(VariableWindow(), calls=True)
    with pytest.warns(UserWarning, match="global pooling"):
        actual = model(x, kernel_size)
    assert torch.equal(actual, F.max_pool2d(x, kernel_size))


def test_constant_input_sized_window_is_converted():
    x = torch.tensor([[[1.0, 3], [0, 4]]])
    model = convert(ConfigurablePool().eval(), calls=True)
    assert model(x).item() == 3.125


class StoredKernelSize(nn.Module):
    def forward(self, x):
        self.size = x.shape[2:]
        return F.max_pool2d(x, self.size)


def test_stored_input_size_is_global():
    x = torch.rand(2, 3, 6, 6)
    model = convert(StoredKernelSize(), calls=True)
    with pytest.warns(UserWarning, match="global pooling"):
        actual = model(x)
    assert torch.equal(actual, F.max_pool2d(x, 6))


class PaddedWindow(nn.Module):
    def forward(self, x):
        return F.max_pool2d(x, x.size(3), stride=2, padding=2)


def test_padded_window_is_not_global():
    x = torch.rand(2, 3, 6, 6)
    model = convert(PaddedWindow().eval(), calls=True)
    assert torch.equal(model(x), moment_pool2d(x, 6, stride=2, padding=2, mode="expected"))


def test_fx_rejects_possibly_global_window():
    with pytest.raises(ValueError, match="adaptive_max_pool"):
        torch.fx.symbolic_trace(convert(VariableWindow(), calls=True))


@pytest.fixture
def parametrized_model():
    """A converted module whose generated class `torch.nn.utils.parametrize` has subclassed."""
    model = convert(ConfigurablePool(), calls=True)
    model.weight = nn.Parameter(torch.ones(2, 2))
    return nn.utils.parametrizations.weight_norm(model)


def test_second_conversion_keeps_derived_class(parametrized_model):
    assert_converted(convert(parametrized_model, strength=0.5), strength=0.5)
    assert parametrized_model.weight.shape == (2, 2)


def test_max_method_rejects_derived_class(parametrized_model):
    with pytest.raises(ValueError, match="has replaced its class"):
        convert(parametrized_model, method="max")
