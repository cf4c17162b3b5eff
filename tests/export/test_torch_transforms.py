"""torch.func transforms and forward-mode differentiation give the float64 reference's values."""

import pytest
import torch
from torch import func
from torch.autograd import forward_ad

import maxmorph.torch as mt
from maxmorph._diagnostics.reference import PAD_MODES
from tests.support.torch_reference import assert_tensors_close, compute_filter

pytestmark = pytest.mark.filterwarnings("ignore:.torch.jit.script")  # forward AD's own use


@pytest.fixture(autouse=True)
def _seed_torch():
    torch.manual_seed(0)


def compute_erosion(image, structure, mode):
    units = torch.eye(structure.numel()).reshape(-1, *structure.shape)
    return compute_filter("concave", image, units, -structure.flatten(), mode, 0.5)


@pytest.fixture(params=["planar", "multi-channel", "erosion"])
def case(request):
    """Return our function, the reference, and their tensor arguments. Both take `mode` last."""
    image = torch.rand(2, 3, 4, 6)
    if request.param == "erosion":
        return (
            lambda x, structure, mode: mt.erosion(x, structure, mode=mode, cval=0.5),
            compute_erosion,
            (image, torch.rand(2, 3)),
        )
    shape = (4, 11, 2) if request.param == "planar" else (2, 4, 3, 3, 2)
    return (
        lambda x, weight, bias, mode: mt.convex_filter(x, weight, bias, mode=mode, cval=0.5),
        lambda *arguments: compute_filter("convex", *arguments, 0.5),
        (image, torch.randn(shape), torch.randn(shape[: len(shape) // 2])),
    )


@pytest.mark.parametrize("mode", PAD_MODES)
def test_grad_and_jvp(case, mode):
    *functions, primals = case
    tangents, argnums = tuple(map(torch.randn_like, primals)), tuple(range(len(primals)))

    def compute_derivatives(function):
        gradients = func.grad(lambda *x: function(*x, mode).square().sum(), argnums)(*primals)
        return *gradients, *func.jvp(lambda *x: function(*x, mode), primals, tangents)

    assert_tensors_close(*map(compute_derivatives, functions))


def test_vmap_over_inputs_and_over_parameters(case):
    *functions, (image, *parameters) = case
    ensemble = [torch.stack([x, x.flip(0)], -1) for x in parameters]

    def map_function(function):
        def compute_loss(weight, x):
            return function(x, weight, *parameters[1:], "wrap").square().sum()

        return (
            func.vmap(lambda x: function(x, *parameters, "wrap"), 1)(image.movedim(0, 1)),
            func.vmap(lambda *x: function(image, *x, "wrap"), -1)(*ensemble),
            func.vmap(func.grad(compute_loss), (None, 0))(parameters[0], image),
        )

    assert_tensors_close(*map(map_function, functions))


def test_backward_through_vmap_dual_tensors_and_second_derivatives(case):
    *functions, (image, weight, *others) = case
    tangent = torch.randn_like(image)

    def compute_derivatives(function):
        leaf = image.clone().requires_grad_()
        func.vmap(lambda x: function(x, weight, *others, "nearest"))(leaf).square().sum().backward()
        with forward_ad.dual_level():
            dual = function(forward_ad.make_dual(image, tangent), weight, *others, "nearest")
            derivative = forward_ad.unpack_dual(dual).tangent
        hessian = func.hessian(lambda w: function(image, w, *others, "nearest").square().sum())
        return leaf.grad, derivative, hessian(weight)

    assert_tensors_close(*map(compute_derivatives, functions))


def test_flat_morphology_under_transforms():
    image = torch.rand(2, 8, 8)

    def close(x):
        return mt.closing(x, footprint=[[1, 1, 0], [0, 1, 1]])

    result, tangent = func.jvp(close, (image,), (2 * image,))
    assert torch.equal(result, close(image))
    assert torch.equal(tangent, 2 * result)
    assert torch.equal(func.vmap(close)(image), result)
    assert func.grad(lambda x: close(x).sum())(image).sum() == image.numel()


def test_jvp_inside_a_compiled_function():
    image, structure = torch.rand(8, 8), torch.zeros(3, 3)

    def compute_tangent(x):
        return func.jvp(lambda y: mt.dilation(y, structure), (x,), (torch.ones_like(x),))[1]

    compiled = torch.compile(compute_tangent, backend="aot_eager")
    assert torch.equal(compiled(image), torch.ones_like(image))
