"""maxmorph.torch against plain PyTorch and SciPy, and tensors as inputs of the NumPy API."""

import contextlib
import copy
import io
import pickle
import types

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from scipy import ndimage
from torch import nn

import maxmorph as mm
import maxmorph.torch as mt
from maxmorph._backend import torch_interop
from maxmorph._backend.dispatch import dispatch
from maxmorph.torch import _custom_ops
from tests.support import backends, cuda_emulator, generators
from tests.support.generators import make_random_net, make_random_units
from tests.support.reference_models import FILTERS, assert_close
from tests.support.torch_reference import assert_same_with_gradients, compute_filter, to_numpy

FUNCTIONS = {"convex": mt.convex_filter, "concave": mt.concave_filter}
STREAM = 0x7770


@pytest.fixture(autouse=True)
def _seed_torch():
    torch.manual_seed(0)


@pytest.fixture
def emulated_torch_gpu(emulated_cupy, monkeypatch):
    """Tensors stay in the host's memory, but count as on the emulator's second GPU."""
    stream = types.SimpleNamespace(__cuda_stream__=lambda: (0, STREAM))
    monkeypatch.setattr(torch_interop, "_get_device_name", lambda tensor: "cuda:1")
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: stream)
    return emulated_cupy


@pytest.fixture(params=["cpu", *backends.GPUS])
def device(request):
    if request.param == "emulator":
        request.getfixturevalue("emulated_torch_gpu")
    elif request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("PyTorch has no GPU")
    return "cuda" if request.param == "cuda" else "cpu"


def make_small_model():
    model = nn.Sequential(mt.Convex(3, 4), mt.Erosion(2), mt.Concave((2, 5), 3, bias=False))
    model.append(mt.Dilation((3, 4)))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.normal_(0, 0.3)
    return model


@settings(max_examples=25)
@given(generators.random_generators, generators.filter_kinds, generators.border_modes)
def test_filters_and_their_gradients(device, rng, kind, mode):
    shape = *rng.integers(1, 4, rng.integers(3)), *rng.integers(1, 20, 2)
    weight, bias = make_random_units(rng, rng.integers(1, 9), rng.integers(1, 8, 2))
    arrays = [rng.random(shape, np.float32), weight, bias][: rng.integers(2, 4)]
    inputs = [torch.tensor(array, device=device, requires_grad=True) for array in arrays]
    assert_same_with_gradients(
        FUNCTIONS[kind](*inputs, mode=mode, cval=0.5),
        compute_filter(kind, *inputs, mode=mode, cval=0.5),
        inputs,
    )


@pytest.mark.parametrize("window", [(3, 3), (2, 5), (1, 4)], ids=str)
@pytest.mark.parametrize("name", ["dilation", "erosion"])
def test_morphology_matches_scipy(device, name, window):
    image = torch.rand(12, 15, device=device, requires_grad=True)
    structure = torch.rand(window, device=device)
    structure[0, 0] = -torch.inf
    structure.requires_grad_()

    def apply_scipy(image, structure):
        options = {"footprint": structure > -np.inf, "mode": "constant", "cval": 0.5}
        return getattr(ndimage, f"grey_{name}")(image, structure=structure.clip(-9), **options)

    result = getattr(mt, name)(image, structure, mode="constant", cval=0.5)
    expected = apply_scipy(to_numpy(image), to_numpy(structure))
    assert_close(to_numpy(result), expected)

    upstream, steps = torch.rand_like(result), [torch.randn_like(x) for x in (image, structure)]
    gradients = torch.autograd.grad(result, (image, structure), upstream)
    moved = apply_scipy(
        to_numpy(image) + 1e-9 * to_numpy(steps[0]), to_numpy(structure) + 1e-9 * to_numpy(steps[1])
    )
    slope = sum((gradient * step).sum() for gradient, step in zip(gradients, steps, strict=True))
    assert slope.item() == pytest.approx(
        ((moved - expected) * to_numpy(upstream)).sum() / 1e-9, 1e-3
    )


@settings(max_examples=15)
@given(generators.random_generators, generators.filter_kinds, generators.border_modes)
def test_multi_channel_filters_and_their_gradients(device, rng, kind, mode):
    outputs, units, channels, *_ = shape = rng.integers(1, 5, 5).tolist()
    image_shape = *rng.integers(1, 3, rng.integers(3)), channels, *rng.integers(1, 20, 2)
    arrays = [rng.standard_normal(s, np.float32) for s in (image_shape, shape, (outputs, units))]
    inputs = [torch.tensor(x, device=device, requires_grad=True) for x in arrays]
    inputs = inputs[: rng.integers(2, 4)]
    assert_same_with_gradients(
        FUNCTIONS[kind](*inputs, mode=mode, cval=0.5),
        compute_filter(kind, *inputs, mode=mode, cval=0.5),
        inputs,
    )


def test_equivariant_modules_stay_equivariant_in_training():
    model = nn.Sequential(
        mt.Convex(3, 4, input_channels=3, output_channels=5, equivariant=True),
        mt.Concave(3, 4, input_channels=5, output_channels=1, equivariant=True),
        mt.Convex(3, 2, equivariant=True),
    )
    image, optimizer = torch.rand(2, 3, 12, 12), torch.optim.Adam(model.parameters(), 0.02)
    losses = []
    for _ in range(20):
        optimizer.zero_grad()
        losses.append(loss := nn.functional.mse_loss(model(image), image[:, 2:]))
        loss.backward()
        optimizer.step()
    assert losses[-1] < losses[0] / 2
    actual = to_numpy(model(100 * image + 30_000))
    np.testing.assert_allclose(actual, 100 * to_numpy(model(image)) + 30_000, 0, 0.05)


@pytest.mark.parametrize("footprint", [mm.disk(2), [[1, 1]], [[7, 0], [1, 1]]], ids=len)
@pytest.mark.parametrize("name", ["dilation", "erosion", "opening", "closing"])
def test_flat_morphology_matches_scipy_with_and_without_gradients(device, name, footprint):
    function, module = getattr(mt, name), getattr(mt, name.title())(footprint=footprint).to(device)
    image, apply_scipy = torch.rand(2, 9, 11, device=device), getattr(ndimage, f"grey_{name}")
    expected = apply_scipy(to_numpy(image), footprint=footprint, axes=(1, 2))
    assert not module.state_dict()
    for requires_grad in False, True:
        image.requires_grad_(requires_grad)
        on_device = torch.tensor(footprint, dtype=torch.float32, device=device)
        results = [function(image, footprint=x) for x in (footprint, on_device)] + [module(image)]
        for result in results:
            np.testing.assert_array_equal(to_numpy(result), expected)
        rectangle = apply_scipy(to_numpy(image), (1, 2, 3))
        np.testing.assert_array_equal(to_numpy(function(image, size=(2, 3))), rectangle)
    # A flat operation selects one pixel, so it is linear in the image for fixed indices.
    (gradient,) = torch.autograd.grad(results[0], image, upstream := torch.rand_like(image))
    assert (gradient * image).sum().item() == pytest.approx((to_numpy(upstream) * expected).sum())


@pytest.mark.parametrize("name", ["dilation", "erosion"])
@pytest.mark.parametrize("value", [torch.inf, -torch.inf, torch.nan])
def test_non_finite_pixels_outside_the_footprint_do_not_leak(device, name, value):
    image, footprint = torch.rand(7, 40, device=device), mm.diamond(1)
    image[3, 20] = value
    expected = getattr(mm.ndimage, f"grey_{name}")(to_numpy(image), footprint=footprint)
    for requires_grad in False, True:
        result = getattr(mt, name)(image.requires_grad_(requires_grad), footprint=footprint)
        np.testing.assert_array_equal(to_numpy(result), expected)


def test_footprint_selects_the_heights_that_count():
    image, structure, footprint = torch.rand(9, 9), torch.rand(3, 3), mm.diamond(1)
    options = {"structure": to_numpy(structure), "footprint": footprint}
    result = mt.opening(image, structure, footprint=footprint)
    assert_close(to_numpy(result), ndimage.grey_opening(to_numpy(image), **options))


def test_any_strides_and_empty_batches(device):
    layer = make_small_model().to(device)
    image = torch.rand(2, 3, 20, 24, device=device)
    expected = layer(image)
    for same in image.to(memory_format=torch.channels_last), image.mT.contiguous().mT:
        assert torch.equal(layer(same), expected)
    assert torch.equal(layer(image[:1].expand(2, -1, -1, -1))[1], expected[0])
    empty = image[:0].requires_grad_()
    layer(empty).sum().backward()
    assert empty.grad.shape == empty.shape
    assert not any(parameter.grad.any() for parameter in layer.parameters())


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # opcheck reads it on its clones
def test_opcheck():
    image, weight, bias = (torch.rand(s, requires_grad=True) for s in [(2, 9, 8), (3, 2, 5), (3,)])
    window, heights = torch.empty(0, 2, 2), torch.rand(4, requires_grad=True)
    index = torch.randint(3, image.shape, dtype=torch.int32)
    backward = torch.rand(image.shape), image.detach(), weight.detach(), index, "wrap", 0.0
    for op, arguments in [
        (_custom_ops.maxout, (image, weight, bias, False, "reflect", 0.0, True)),
        (
            _custom_ops.maxout,
            (image.mT.detach().half(), weight, None, True, "constant", 1.0, False),
        ),
        (_custom_ops.maxout, (image, window, heights, True, "wrap", 0.0, True)),
        (_custom_ops.maxout, (image, torch.rand(3, 2, 2, 1, 3), None, True, "wrap", 0.0, True)),
        (_custom_ops.flat_morphology, (image, torch.eye(2).bool(), False, "nearest", 0.0)),
        (_custom_ops.maxout_backward, (*backward, True)),
        (_custom_ops.maxout_backward, (*backward, False)),
        (
            torch.ops.maxmorph.find_damage.default,
            (image.detach().round(), "black,white", 1.0, "reflect"),
        ),
    ]:
        assert set(torch.library.opcheck(op, arguments).values()) == {"SUCCESS"}


@pytest.mark.filterwarnings("ignore:.torch.jit.script_method. is deprecated")  # Inductor's own use
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_compile_needs_one_graph_for_all_sizes(rng, backend):
    net = make_random_net(rng, window=(3, 3), keep_undamaged=True)
    model = nn.Sequential(mt.from_net(net), make_small_model())
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=backend)
    for stance, shape in ("default", (2, 3, 20, 24)), ("fail_on_recompile", (4, 3, 17, 31)):
        image = (torch.rand(shape) * (torch.rand(shape[2:]) < 0.7)).requires_grad_()
        with torch.compiler.set_stance(stance):
            result = compiled(image)
        assert_same_with_gradients(result, model(image), [image, *model.parameters()])


def test_graph_exported_for_inference_is_differentiable():
    model = nn.Sequential(make_small_model(), mt.Closing(footprint=[[1, 1], [0, 1]]))
    image = torch.rand(2, 1, 9, 9)
    with torch.no_grad():
        exported = torch.export.export(model, (image,)).module()
    image.requires_grad_()
    assert_same_with_gradients(exported(image), model(image), [image])


def test_autocast_keeps_float32():
    convolution, layer, image = nn.Conv2d(1, 2, 3), make_small_model(), torch.rand(2, 1, 16, 16)
    with torch.autocast("cpu", torch.bfloat16):
        maps = convolution(image)
        result = layer(maps)
    assert (maps.dtype, result.dtype) == (torch.bfloat16, torch.float32)
    assert torch.equal(result, layer(maps.float()))
    result.sum().backward()
    assert convolution.weight.grad.abs().min() > 0


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64], ids=str)
def test_float_dtypes_are_preserved(dtype):
    layer, image = mt.Convex(3, 9, dtype=dtype), torch.rand(9, 9).to(dtype).requires_grad_()
    result = layer(image)
    result.sum().backward()
    assert result.dtype == image.grad.dtype == layer.weight.grad.dtype == dtype
    assert_close(to_numpy(result), ndimage.grey_dilation(to_numpy(image), 3))
    assert layer(torch.ones(4, 4, dtype=torch.uint8)).dtype == torch.float32


def test_modules_copy_save_print_and_start_on_meta(rng):
    model = nn.Sequential(
        make_small_model(), mt.from_net(make_random_net(rng, ["convex", "erosion"]))
    )
    image, file = torch.rand(1, 1, 12, 12), io.BytesIO()
    torch.save(model.state_dict(), file)
    file.seek(0)
    loaded = copy.deepcopy(model).to("meta")
    assert loaded(image.to("meta")).shape == image.shape
    loaded.load_state_dict(torch.load(file), assign=True)
    for clone in loaded, pickle.loads(pickle.dumps(model)):
        assert torch.equal(clone(image), model(image))
    assert repr(model[0][0]) == "Convex(window=(3, 3), units=4, bias=True, mode='reflect')"

    late = mt.Concave(5, 9, device="meta").to_empty(device="cpu")
    late.reset_parameters()
    assert torch.equal(late(image), mt.Erosion(3)(image))


class RestoredDataset(torch.utils.data.Dataset):
    def __init__(self, module, images):
        self.module, self.images = module, images

    def __len__(self):
        return len(self.images)

    @torch.no_grad()
    def __getitem__(self, number):
        return self.module(self.images[number]), mm.get_num_threads()


@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
@pytest.mark.parametrize("start", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_data_loader_workers(start):
    mm.set_num_threads(3)
    module = mt.from_net(mm.load("pepper"))
    images = torch.rand(4, 1, 90, 90) * torch.rand(4, 1, 90, 90).round()
    expected = torch.stack([module(image) for image in images])
    loader = torch.utils.data.DataLoader(
        RestoredDataset(module, images),
        4,
        num_workers=1,
        multiprocessing_context=start,
        timeout=120,
    )
    ((results, threads),) = loader
    assert_close(to_numpy(results), to_numpy(expected))
    assert threads.tolist() == [1] * 4


@settings(max_examples=20)
@given(generators.random_generators, generators.border_modes)
def test_from_net_and_back(device, rng, mode):
    layers = rng.choice(["convex", "concave", "dilation", "erosion"], rng.integers(1, 5)).tolist()
    options = {"mode": mode, "keep_undamaged": bool(rng.integers(3))}
    net = make_random_net(rng, layers, tuple(rng.integers(1, 6, 2)), **options)
    net.fills = [("black",), ("white",), ("black", "white")][rng.integers(3)]
    white = rng.choice([1, 255]).item()
    image = rng.choice(np.float32([0, 0, 0.3, 0.6, 1]), (2, rng.integers(1, 5), 25, 30)) * white
    image[..., :16, :16] = 0
    expected = net(image, data_range=white, channel_axis=1)

    module = mt.from_net(net, data_range=white).to(device)
    assert_close(to_numpy(module(torch.tensor(image, device=device))), expected)
    back = mt.to_net(module)
    assert repr(back) == repr(net)
    np.testing.assert_array_equal(back(image, channel_axis=1), expected)


def test_a_net_learns_as_a_module_and_saves(photo, tmp_path):
    net = mm.FilterNet(window=5, units=25, keep_undamaged=True)
    clean = photo[None, 100:164, 200:264] / np.float32(255)
    damaged = mm.Pepper(0.5)(clean, rng=0)
    before, module = net(damaged), mt.from_net(net)
    optimizer = torch.optim.Adam(module.parameters(), 2e-3)
    for _ in range(60):
        optimizer.zero_grad()
        nn.functional.mse_loss(module(torch.tensor(damaged)), torch.tensor(clean)).backward()
        optimizer.step()
    mt.to_net(module).save(tmp_path / "net.npz")
    trained = mm.load(tmp_path / "net.npz")
    assert mm.metrics.psnr(trained(damaged), clean) > mm.metrics.psnr(before, clean) + 3
    assert not any(layer.bias.any() for layer in trained.layers)
    np.testing.assert_array_equal(net(damaged), before)


def test_a_sequence_of_filters_becomes_a_net():
    model, image = make_small_model(), torch.rand(20, 30)
    assert_close(mt.to_net(model)(image.numpy()), to_numpy(model(image)))


def test_invalid_arguments_are_rejected():
    image, weight = torch.rand(8, 8), torch.rand(2, 3, 3)
    multi_channel = mt.Convex(3, 2, input_channels=3)
    mixed = nn.Sequential(mt.Dilation(), mt.Erosion(mode="wrap"))
    for error, message, call in [
        (ValueError, "^input must", lambda: mt.convex_filter(image[0], weight)),
        (TypeError, "^input must", lambda: mt.convex_filter(image * 1j, weight)),
        (ValueError, "^weight must", lambda: mt.convex_filter(image, weight[:, None])),
        (ValueError, "^bias must", lambda: mt.convex_filter(image, weight, image[0])),
        (ValueError, "^mode must", lambda: mt.convex_filter(image, weight, mode="circular")),
        (TypeError, "^weight must be on", lambda: mt.convex_filter(image, weight.to("meta"))),
        (ValueError, "^structure must", lambda: mt.dilation(image, image > 0.5)),
        (TypeError, "^structure must.*footprint=", lambda: mt.dilation(image, mm.disk(1))),
        (TypeError, "^size is required", lambda: mt.opening(image)),
        (ValueError, "^footprint must", lambda: mt.closing(image, footprint=[[0]])),
        (ValueError, r"^input must.* 3 input.*\(2, 3, 3", lambda: multi_channel(weight)),
        (ValueError, "^equivariant excludes", lambda: mt.Convex(equivariant=True, bias=True)),
        (ValueError, "^units must", lambda: mt.Convex(3, 0)),
        (ValueError, "^window must", lambda: mt.Erosion((1, 2, 3))),
        (TypeError, "^net must", lambda: mt.from_net("pepper")),
        (TypeError, "^input must", lambda: mt.from_net(mm.FilterNet())(image.byte())),
        (TypeError, "cannot hold a ReLU", lambda: mt.to_net(nn.Sequential(nn.ReLU()))),
        (ValueError, "one mode", lambda: mt.to_net(mixed)),
    ]:
        with pytest.raises(error, match=message):
            call()


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32, torch.bfloat16], ids=str)
def test_net_accepts_and_returns_tensors(device, rng, dtype):
    net = make_random_net(rng, window=(5, 5), bias=False, keep_undamaged=True)
    image = torch.randint(1, 200, (1, 2, 12, 14), device=device).to(dtype)
    dead = torch.rand(12, 14, device=device) < 0.3
    array = to_numpy(image).astype("u1" if dtype == torch.uint8 else "f4")
    expected = net(array, missing=to_numpy(dead), channel_axis=1)
    result = net(image, missing=dead, channel_axis=1)
    assert (result.dtype, result.device) == (dtype, image.device)
    assert np.abs(to_numpy(result) - expected).max() <= (1e-2 if dtype == torch.float32 else 1)
    assert net(image, missing=dead, channel_axis=1, out=image) is image
    assert torch.equal(image, result)


@pytest.mark.parametrize("kind", FILTERS)
def test_filters_accept_and_return_tensors(device, rng, kind):
    image = torch.rand(20, 24, device=device, requires_grad=True)
    weights, bias = make_random_units(rng, 4, (3, 3))
    with torch.no_grad():
        result, index = FILTERS[kind](image, weights, bias, return_index=True)
        gradients = mm.filter_backward(result, image, weights, index)
    expected = compute_filter(
        kind, image, *(torch.tensor(x, device=device) for x in (weights, bias))
    )
    assert_close(to_numpy(result), to_numpy(expected))
    assert_close(to_numpy(gradients.image), to_numpy(*torch.autograd.grad(expected, image, result)))


def test_unsafe_tensor_arguments_are_rejected():
    net, image = mm.FilterNet(window=3, units=9), torch.rand(8, 8)
    with pytest.raises(ValueError, match=r"use maxmorph\.torch"):
        net(image.clone().requires_grad_())
    with pytest.raises(TypeError, match=r"^out must be a tensor"):
        net(image, out=image.numpy())
    with pytest.raises(TypeError, match=r"^out must have dtype"):
        net(image, out=image.double())
    with pytest.raises(ValueError, match=r"^out must not be an expanded"):
        net(image, out=torch.empty(8).expand(8, 8))
    with pytest.raises(TypeError, match="not meta"):
        net(image.to("meta"))
    loss = (image * torch.ones(8, requires_grad=True)).sum()
    net(image, out=image)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.emulator
@pytest.mark.usefixtures("emulated_torch_gpu")
def test_gpu_results_use_torchs_own_storage():
    """Storage imported through DLPack is not resizable, and record_stream ignores it."""
    image = torch.rand(6, 8)
    result = mm.convex_filter(image, [[[2]]])
    assert result.untyped_storage().resizable()
    assert torch.equal(result, 2 * image)
    assert torch.equal(dispatch(lambda array: array[::-1], image, {}), image.flip(0))


@pytest.mark.emulator
def test_gpu_work_uses_torchs_stream_without_synchronisation_or_upload(
    emulated_torch_gpu, monkeypatch
):
    model = nn.Sequential(mt.from_net(mm.FilterNet(keep_undamaged=True)), make_small_model())
    image = torch.rand(1, 1, 20, 20, requires_grad=True)
    model(image)  # the first call probes the tensor cores
    waits = emulated_torch_gpu.state.synchronisations
    monkeypatch.delattr(emulated_torch_gpu, "asarray")
    result = model(image)
    assert cuda_emulator.get_last_launch() == (1, STREAM)
    launches = cuda_emulator.get_launch_count()
    result.sum().backward()
    assert cuda_emulator.get_launch_count() > launches
    assert cuda_emulator.get_last_launch() == (1, STREAM)
    assert emulated_torch_gpu.state.synchronisations == waits


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch has no GPU")
def test_a_module_waits_for_earlier_work_on_its_stream():
    model, image = make_small_model(), torch.rand(1, 1, 40, 50)
    expected = model(image * 128)
    with torch.cuda.stream(torch.cuda.Stream()):
        source, slow = image.cuda(), torch.zeros(2**28, device="cuda")
        model.cuda()(source)
        for _ in range(128):
            slow += 1
        assert_close(to_numpy(model(source * slow[-1])), to_numpy(expected))
