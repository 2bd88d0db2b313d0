import ast
import copy
from pkgutil import resolve_name

import pytest
import torch

from bulwarq import torch_internals
from tests.private_names import SOURCE, is_private, names_used


@pytest.mark.parametrize("name", [*filter(is_private, names_used(SOURCE / "torch_internals.py", "torch"))])
def test_torch_still_has_the_private_name(name):
    assert resolve_name(name) is not None


def test_no_other_module_uses_a_private_name():
    members = {*dir(torch.Tensor), *dir(torch.nn.Module()), *dir(torch.ops.aten.add.Tensor)}
    for path in {*SOURCE.rglob("*.py")} - {SOURCE / "torch_internals.py"}:
        nodes = [
            node for node in ast.walk(ast.parse(path.read_text("utf-8"))) if isinstance(node, ast.Attribute)
        ]
        others = {node.attr for node in nodes if ast.unparse(node.value) != "self"}
        assert not [*filter(is_private, [*names_used(path, "torch"), *others & members])], path


def test_an_operator_still_has_its_schema():
    add = torch_internals.aten_operator("add_.Tensor")
    assert torch_internals.is_mutable(add)
    assert list(torch_internals.parameters_of(add).items())[:2] == [("self", "Tensor"), ("other", "Tensor")]
    assert torch_internals.aten_operator("add.nonsense") is None


def test_a_module_still_keeps_its_children_in_modules():
    original = torch.nn.Sequential(torch.nn.ReLU())
    torch_internals.unshare_children(view := copy.copy(original))
    view[0] = torch.nn.Tanh()
    assert isinstance(original[0], torch.nn.ReLU)


def test_a_func_transform_is_noticed_and_plain_tensors_escape_it():
    def double(x):
        assert torch_internals.in_func_transform()
        with torch_internals.plain_tensors():
            made.append(torch.ones(1))
        return 2 * x

    made = []
    torch.func.grad(double)(torch.tensor(1.0))
    assert not torch_internals.in_func_transform()
    assert made[0].data_ptr()  # a transform's tensor has no storage
    with torch.inference_mode(), torch_internals.plain_tensors():
        assert not torch.ones(1).is_inference()


@pytest.mark.parametrize("batched", [False, True])
def test_a_batched_cotangent_is_noticed(batched):
    x, seen = torch.ones(2, requires_grad=True), []
    (y := 2 * x).register_hook(lambda cotangent: seen.append(torch_internals.is_batched_cotangent(cotangent)))
    torch.autograd.grad(y, x, torch.eye(2) if batched else torch.ones(2), is_grads_batched=batched)
    assert seen == [batched]


@pytest.mark.skipif(not torch.backends.openmp.is_available(), reason="this torch has no OpenMP")
@pytest.mark.skipif("GCC" not in torch.__config__.show(), reason="only GCC's runtime must have this entry")
def test_gomp_parallel_is_found():
    assert torch_internals.openmp_entry()
