"""Finds uses of torch's private names in Python source, by inspecting its syntax tree."""

import ast

import torch
from torch import nn
from torch.autograd import forward_ad


def is_private(name):
    return name.startswith("_") and name != "_" and not name.endswith("__")


def _collect_private_names(*objects):
    return {name for value in objects for name in dir(value) if is_private(name)}


# An attribute with one of these names is assumed to be torch's, whatever the expression before the dot.
_MEMBER_NAMES = _collect_private_names(
    nn.Module(), nn.Module().state_dict(), nn.Parameter(), torch.optim.Optimizer, torch.autograd.Function
)
# These count only as strings. As attributes, they are recognized by the imported name that starts the expression.
_NAMESPACE_NAMES = _collect_private_names(torch, torch.compiler, forward_ad)


def find_private_uses(sources):
    """Return "file:line: name" for each use in `sources`, a dict from file names to source code."""
    trees = {file_name: ast.parse(source) for file_name, source in sources.items()}
    torch_subclasses = _find_torch_subclasses(trees.values())
    uses = []
    for file_name, tree in trees.items():
        torch_aliases = _get_torch_aliases(tree)
        foreign_names = _MEMBER_NAMES - _get_own_members(tree, torch_subclasses)
        for node in ast.walk(tree):
            for name in _get_private_names(node, torch_aliases, foreign_names):
                uses.append(f"{file_name}:{node.lineno}: {name}")
    return uses


def _get_private_names(node, torch_aliases, foreign_names):
    if isinstance(node, ast.Import | ast.ImportFrom):
        return [part for _, path in _get_torch_imports(node) for part in path.split(".") if is_private(part)]
    if isinstance(node, ast.Attribute):
        is_on_torch = is_private(node.attr) and _get_root_name(node) in torch_aliases
        return [node.attr] if is_on_torch or node.attr in foreign_names else []
    if isinstance(node, ast.Constant):  # for getattr, vars and similar lookups
        return [node.value] if node.value in foreign_names or node.value in _NAMESPACE_NAMES else []
    if isinstance(node, ast.ClassDef):
        return sorted(_get_class_body_names(node) & foreign_names)
    return []


def _get_torch_imports(node):
    """Return the local name and the dotted path of everything that an import statement takes from torch."""
    if isinstance(node, ast.Import):
        imports = [(alias.asname or alias.name.partition(".")[0], alias.name) for alias in node.names]
    elif isinstance(node, ast.ImportFrom) and node.level == 0:
        imports = [(alias.asname or alias.name, f"{node.module}.{alias.name}") for alias in node.names]
    else:
        imports = []
    return [(name, path) for name, path in imports if path.partition(".")[0] == "torch"]


def _get_torch_aliases(tree):
    return {name for node in ast.walk(tree) for name, _ in _get_torch_imports(node)}


def _get_root_name(node):
    """Return `a` for the expression `a.b().c`, or None if it does not start with a name."""
    while isinstance(node, ast.Attribute | ast.Call):
        node = node.value if isinstance(node, ast.Attribute) else node.func
    return node.id if isinstance(node, ast.Name) else None


def _get_classes(tree):
    return [node for node in ast.walk(tree) if isinstance(node, ast.ClassDef)]


def _find_torch_subclasses(trees):
    """Return the names of the classes that derive from a class of torch's, directly or not."""
    classes = []
    for tree in trees:
        torch_aliases = _get_torch_aliases(tree)
        classes.extend((node, torch_aliases) for node in _get_classes(tree))
    subclasses = set()
    while True:
        previous_count = len(subclasses)
        for node, torch_aliases in classes:
            for base in node.bases:
                base_name = ast.unparse(base).rpartition(".")[2]
                if _get_root_name(base) in torch_aliases or base_name in subclasses:
                    subclasses.add(node.name)
        if len(subclasses) == previous_count:
            return subclasses


def _get_class_body_names(node):
    """Return the names of the methods and attributes that a class body defines."""
    names = set()
    for statement in node.body:
        if isinstance(statement, ast.FunctionDef):
            names.add(statement.name)
        elif isinstance(statement, ast.Assign):
            names.update(ast.unparse(target) for target in statement.targets)
        elif isinstance(statement, ast.AnnAssign):
            names.add(ast.unparse(statement.target))
    return names


def _get_own_members(tree, torch_subclasses):
    """Return the members of the file's classes that do not derive from torch's, and so override nothing."""
    members = set()
    for class_node in _get_classes(tree):
        if class_node.name not in torch_subclasses:
            members |= _get_class_body_names(class_node)
            for node in ast.walk(class_node):
                is_assignment = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
                if is_assignment and ast.unparse(node.value) == "self":
                    members.add(node.attr)
    return members
