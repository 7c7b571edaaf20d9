"""Each private name of `nn.Module` still means what `momentpool._module_internals` assumes."""

import ast
from pathlib import Path

import pytest
import torch
from torch import nn

from momentpool import _module_internals
from momentpool._module_internals import MODULE_STATE_NAMES, ModuleWithCallbacks, copy_module_state

PRIVATE_MODULE_NAMES = {name for name in dir(nn.Module()) if name.startswith("_") and not name.startswith("__")}


def find_private_names(source):
    """Return the private names of `nn.Module` that `source` uses as an attribute, method, keyword or string."""
    names = set()
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Attribute(attr=name) | ast.FunctionDef(name=name) | ast.keyword(arg=name):
                names.add(name)
            case ast.Constant(value=str(name)):
                names.add(name)
    return names & PRIVATE_MODULE_NAMES


@pytest.mark.parametrize(
    "source", ["module._buffers", "def _apply(self): ...", "update(_modules={})", "vars(module)['_forward_hooks']"]
)
def test_find_private_names_detects_use(source):
    assert find_private_names(source)


def test_private_names_are_confined_to_compatibility_modules():
    package_directory = Path(_module_internals.__file__).parent
    paths = [*package_directory.glob("*.py"), *package_directory.glob("_convert/*.py")]
    actual = {path.name for path in paths if find_private_names(path.read_text(encoding="utf-8"))}
    assert actual <= {"_module_internals.py", "_torch_compat.py"}


def test_module_state_names_cover_members_and_hooks():
    module = nn.Module()
    module.weight = nn.Parameter(torch.ones(1))
    module.child = nn.ReLU()
    module.register_buffer("count", torch.zeros(1), persistent=False)
    module.register_forward_hook(print)
    module.register_forward_pre_hook(print)
    module.register_full_backward_hook(print)
    module.register_load_state_dict_pre_hook(print)
    module.kernel_size = 2
    assert vars(module).keys() - MODULE_STATE_NAMES == {"kernel_size"}


def test_copy_module_state_copies_training_flag():
    target = nn.ReLU()
    copy_module_state(nn.Identity().eval(), target)
    assert not target.training


def test_copy_module_state_shares_hooks():
    source = nn.Identity()
    target = nn.ReLU()
    handle = source.register_forward_hook(lambda module, inputs, output: output + 1)
    copy_module_state(source, target)
    assert target(torch.zeros(())) == 1
    handle.remove()
    assert target(torch.zeros(())) == 0


def test_copy_module_state_merges_buffers():
    source = nn.Module()
    source.register_buffer("copied", torch.zeros(()))
    source.register_buffer("excluded", torch.zeros(()))
    target = nn.Module()
    target.register_buffer("existing", torch.zeros(()))
    copy_module_state(source, target, excluded_buffers=["excluded"])
    assert list(target.state_dict()) == ["copied", "existing"]
    assert list(source.state_dict()) == ["copied", "excluded"]


class RecordingModule(ModuleWithCallbacks):
    """Records each callback with the module's state at that time, and stores an additional entry."""

    def __init__(self, load_errors=()):
        super().__init__()
        self.register_buffer("count", torch.zeros(()))
        self.load_errors = list(load_errors)
        self.events = []

    def _momentpool_before_apply(self, transform):
        self.events.append(("before_apply", self.count.dtype, transform(self.count).dtype))

    def _momentpool_before_save(self):
        self.count = torch.ones(())

    def _momentpool_after_save(self, state_dict, prefix):
        state_dict[prefix + "extra"] = state_dict[prefix + "count"] + 1

    def _momentpool_before_load(self, state_dict, prefix, metadata):
        self.events.append(("before_load", self.count.item(), state_dict.pop(prefix + "extra").item(), dict(metadata)))
        return self.load_errors


def test_apply_callback_precedes_cast():
    model = nn.Sequential(RecordingModule()).half()
    assert model[0].events == [("before_apply", torch.float32, torch.float16)]
    assert model[0].count.dtype == torch.float16


def test_save_callbacks_surround_module_entries():
    assert nn.Sequential(RecordingModule()).state_dict() == {"0.count": 1, "0.extra": 2}


def test_load_callback_consumes_key_before_loading():
    state_dict = nn.Sequential(RecordingModule()).state_dict()
    model = nn.Sequential(RecordingModule())
    model.load_state_dict(state_dict)
    assert model[0].events == [("before_load", 0, 2, {"version": 1})]
    assert model[0].count == 1


def test_load_callback_gets_copy_of_state_dict():
    state_dict = RecordingModule().state_dict()
    RecordingModule().load_state_dict(state_dict)
    assert "extra" in state_dict


@pytest.mark.parametrize("strict", [False, True])
def test_load_callback_errors_are_raised(strict):
    with pytest.raises(RuntimeError, match="invalid entry"):
        RecordingModule(load_errors=["invalid entry"]).load_state_dict(RecordingModule().state_dict(), strict=strict)
