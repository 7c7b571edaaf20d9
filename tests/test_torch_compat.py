"""Private torch APIs appear only in the compatibility modules, and behave as `momentpool._torch_compat` assumes."""

import ctypes
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from private_names import find_private_uses
from torch import nn
from torch.autograd import forward_ad
from torch.jit._trace import trace as jit_trace  # public as torch.jit.trace up to torch 2.15
from torch.utils.flop_counter import FlopCounterMode

from momentpool import _torch_compat
from momentpool._simd.threads import CALLBACK_TYPE

COMPATIBILITY_MODULES = ("_torch_compat.py", "_module_internals.py")
CPUINFO = Path("/proc/cpuinfo")
ONES = torch.ones(2)


def test_private_names_only_in_compatibility_modules():
    package_directory = Path(_torch_compat.__file__).parent
    sources = {
        path.relative_to(package_directory).as_posix(): path.read_text(encoding="utf-8")
        for path in package_directory.rglob("*.py")
    }
    uses = find_private_uses(sources)
    assert any(use.startswith("_torch_compat.py") for use in uses)
    assert [use for use in uses if not use.startswith(COMPATIBILITY_MODULES)] == []


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("import torch._dynamo", "_dynamo"),
        ("from torch.nn.modules.batchnorm import _BatchNorm as Base", "_BatchNorm"),
        ("import torch.distributed as group\ngroup.utils._sync_module_states()", "_sync_module_states"),
        ("module._modules", "_modules"),
        ("model.head._buffers.clear()", "_buffers"),
        ("module._forward_hooks = {}", "_forward_hooks"),
        ("tensor._version", "_version"),
        ("vars(module)['_parameters']", "_parameters"),
        ("getattr(forward_ad, '_current_level')", "_current_level"),
        ("getattr(state_dict, '_metadata')", "_metadata"),
        ("from torch import nn\nclass A(nn.Module):\n def _load_from_state_dict(self): ...", "_load_from_state_dict"),
        ("from torch import nn\nclass B(A):\n def _apply(self): ...\nclass A(nn.Module): ...", "_apply"),
    ],
)
def test_find_private_uses_reports(source, name):
    (use,) = find_private_uses({"example.py": source})
    assert use.endswith(f": {name}")


@pytest.mark.parametrize(
    "source",
    [
        "import torch\ntorch.__version__",
        "module._momentpool_record",
        "class Cache:\n def __init__(self): self._modules = {}\n def _apply(self): return self._modules",
    ],
)
def test_find_private_uses_ignores_own_names(source):
    assert find_private_uses({"example.py": source}) == []


def test_is_plain_tensor_accepts_views_and_parameters():
    with torch.inference_mode():
        inference_tensor = torch.ones(2)
    tensors = [ONES, ONES[1:], ONES.expand(2, 2), nn.Parameter(ONES), inference_tensor]
    assert all(map(_torch_compat.is_plain_tensor, tensors))


def test_is_plain_tensor_rejects_special_kinds():
    tensors = [
        torch._efficientzerotensor(2),
        torch._neg_view(ONES),
        ONES.to("meta"),
        ONES.to_sparse(),
        ONES.to_mkldnn(),
    ]
    assert not any(map(_torch_compat.is_plain_tensor, tensors))


def run_in_forward_mode(function):
    with forward_ad.dual_level():
        function(forward_ad.make_dual(ONES, ONES))


def run_in_dispatch_mode(function):
    with FlopCounterMode(display=False):
        function(ONES)


@pytest.mark.parametrize(
    ("run_function", "is_plain_eager", "is_transformed", "is_forward_mode"),
    [
        (lambda function: function(ONES), True, False, False),
        (lambda function: torch.func.grad(function)(ONES), False, True, False),
        (lambda function: torch.vmap(function)(ONES), False, True, False),
        (lambda function: torch.func.jvp(function, (ONES,), (ONES,)), False, True, True),
        (run_in_forward_mode, False, True, True),
        (run_in_dispatch_mode, False, False, False),
        (lambda function: jit_trace(function, ONES, check_trace=False), False, False, False),
    ],
    ids=["eager", "grad", "vmap", "jvp", "dual", "mode", "trace"],
)
def test_detects_transforms_and_tracers(run_function, is_plain_eager, is_transformed, is_forward_mode):
    states = set()

    def record_state(x):
        states.add(
            (_torch_compat.is_plain_eager_mode(), _torch_compat.is_transformed(), _torch_compat.is_in_forward_mode())
        )
        return x.sum()

    run_function(record_state)
    assert states == {(is_plain_eager, is_transformed, is_forward_mode)}


def test_is_functionalizing_under_other_transforms():
    compute_gradient = torch.func.grad(lambda x: x.sum() * _torch_compat.is_functionalizing())
    assert torch.func.functionalize(compute_gradient)(ONES).all()
    assert not compute_gradient(ONES).any()


class ExportFlag(nn.Module):
    def forward(self, x):
        return x * _torch_compat.is_exporting()


@pytest.mark.parametrize("strict", [False, True])
def test_is_exporting_under_export(strict):
    assert torch.export.export(ExportFlag(), (ONES,), strict=strict).module()(ONES).all()


def test_is_not_exporting_under_compile():
    assert not torch.compile(ExportFlag(), backend="eager", fullgraph=True)(ONES).any()


def test_batch_norm_base_covers_only_batch_norm():
    classes = {name: value for name, value in vars(nn).items() if isinstance(value, type)}
    actual = {name for name, value in classes.items() if issubclass(value, _torch_compat.BatchNorm)}
    assert actual == {name for name in vars(nn) if "BatchNorm" in name}


def test_foreach_operators_write_in_place():
    tensors = [torch.zeros(2), torch.zeros(1)]
    _torch_compat.foreach_copy_(tensors, [ONES, ONES[:1] * 2])
    _torch_compat.foreach_add_(tensors, [ONES, ONES[:1]], alpha=10)
    assert [tensor.tolist() for tensor in tensors] == [[11, 11], [12]]


@pytest.mark.skipif(not CPUINFO.exists(), reason="requires /proc/cpuinfo")
def test_bfloat16_support_matches_cpuinfo():
    assert _torch_compat.is_cpu_bfloat16_supported() == ("avx512_bf16" in CPUINFO.read_text())


def test_buffer_slots_include_none():
    module = nn.Module()
    module.register_buffer("empty", None)
    assert _torch_compat.get_buffer_slots(module) == {"empty": None}
    assert not list(module.buffers())


def test_state_dict_metadata_is_keyed_by_module_name():
    assert list(_torch_compat.get_state_dict_metadata(nn.Sequential(nn.ReLU()).state_dict())) == ["", "0"]
    assert _torch_compat.get_state_dict_metadata({}) == {}


def test_load_c_function_uses_loaded_dll_on_windows(monkeypatch):
    monkeypatch.setattr(ctypes, "CDLL", lambda library: SimpleNamespace(symbol=library))
    monkeypatch.setattr(sys, "platform", "win32")
    assert _torch_compat.load_c_function("symbol") == "torch_cpu.dll"


def test_get_uncompiled_function_returns_original():
    def identity(x):
        return x

    assert _torch_compat.get_uncompiled_function(torch.compile(identity)) is identity
    assert _torch_compat.get_uncompiled_function(identity) is identity


def test_parallel_for_runs_each_tile_once():
    parallel_for = _torch_compat.load_c_function("torch_parallel_for")
    tiles = []
    callback = CALLBACK_TYPE(lambda begin, end, _: tiles.extend(range(begin, end)))
    begin = ctypes.c_int64(0)
    end = ctypes.c_int64(9)
    grain_size = ctypes.c_int64(1)
    context = None
    assert parallel_for(begin, end, grain_size, callback, context) == 0
    assert sorted(tiles) == list(range(9))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="requires a GPU")
def test_get_current_stream():
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        assert _torch_compat.get_current_stream(stream.device.index) == stream.cuda_stream
