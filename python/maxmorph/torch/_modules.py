"""Maxout filters and grey morphology as modules."""

from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.types import Device

from maxmorph._filter_net.initialization import make_flat_layer
from maxmorph._maxout.kernels import MAX_CHANNELS, MAX_UNITS
from maxmorph._utils.errors import ArgumentError
from maxmorph._utils.validation import check_bool, check_border_mode, check_int, check_real
from maxmorph.torch import _functional
from maxmorph.torch._custom_ops import make_flat_structure
from maxmorph.torch._functional import Footprint, Size, check_footprint, check_window

# The norm of the noise that makes the initial units of a multi-channel layer differ.
_INITIAL_NOISE_NORM = 0.1


class _Maxout(nn.Module):
    _is_concave: ClassVar[bool]
    bias: nn.Parameter | None

    def __init__(
        self,
        window: Size = 11,
        units: int = 49,
        *,
        bias: bool | None = None,
        mode: str = "reflect",
        cval: float = 0.0,
        start: int | None = None,
        input_channels: int | None = None,
        output_channels: int | None = None,
        equivariant: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.window, self.start = check_window("window", window), start
        self.mode, self.cval = check_border_mode(mode), check_real("cval", cval)
        self.equivariant = check_bool("equivariant", equivariant)
        has_bias = not equivariant if bias is None else check_bool("bias", bias)
        if equivariant and (has_bias or self.mode == "constant"):
            raise ArgumentError("equivariant", "excludes bias=True and mode='constant'")
        self.input_channels = self.output_channels = None
        if input_channels is not None or output_channels is not None:
            inputs = 1 if input_channels is None else input_channels
            outputs = inputs if output_channels is None else output_channels
            self.input_channels = check_int("input_channels", inputs, 1, MAX_CHANNELS)
            self.output_channels = check_int("output_channels", outputs, 1, MAX_CHANNELS)
        self.units = check_int("units", units, 1, MAX_UNITS // (self.output_channels or 1))
        shape: tuple[int, ...] = (self.units, *self.window)
        if self.input_channels and self.output_channels:
            shape = (self.output_channels, self.units, self.input_channels, *self.window)
        self.weight = nn.Parameter(torch.empty(shape, device=device, dtype=dtype))
        bias_shape = shape[:2] if self.input_channels else shape[:1]
        offsets = nn.Parameter(self.weight.new_empty(bias_shape)) if has_bias else None
        self.register_parameter("bias", offsets)
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Initialise as a flat dilation or erosion; see `Convex`."""
        units = make_flat_layer("convex", self.window, self.units, 0, self.start).weights
        if self.input_channels is None:
            self.weight.copy_(torch.from_numpy(units))
        else:
            self.weight.normal_(0, _INITIAL_NOISE_NORM / self.weight[0, 0].numel() ** 0.5)
            self.weight.sub_(self.weight.mean((-3, -2, -1), keepdim=True))
            for channel, weight in enumerate(self.weight):
                weight[:, channel % self.input_channels] += torch.from_numpy(units).to(weight)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def compute_weight(self) -> Tensor:
        """Return the weights that are applied: `weight`, projected if the module is equivariant."""
        return _functional.project_to_unit_sum(self.weight) if self.equivariant else self.weight

    def forward(self, input: Tensor) -> Tensor:
        function = _functional.concave_filter if self._is_concave else _functional.convex_filter
        return function(input, self.compute_weight(), self.bias, mode=self.mode, cval=self.cval)

    def extra_repr(self) -> str:
        text = f"window={self.window}, units={self.units}, bias={self.bias is not None}"
        if self.input_channels is not None:
            text += (
                f", input_channels={self.input_channels}, output_channels={self.output_channels}"
            )
        return text + ", equivariant=True" * self.equivariant + f", mode={self.mode!r}"


class Convex(_Maxout):
    """The maximum of `units` linear filters.

    It starts as a flat dilation. With channels, output channel ``c`` starts as that of input
    channel ``c % input_channels``, plus a little zero-sum noise from PyTorch's generator.

    Parameters
    ----------
    window : int or (int, int)
    units : int
        K, the number of filters for each output channel.
    bias : bool, optional
        Whether each unit has a bias. By default it has one unless the module is `equivariant`.
    mode, cval
        As for `convex_filter`.
    start : int, optional
        The odd side of the initial square; by default the largest that `units` and `window` allow.
    input_channels, output_channels : int, optional
        With either, the module maps (..., C_in, H, W) to (..., C_out, H, W). C_in defaults to 1,
        and C_out to C_in. With neither, it filters every plane of (..., H, W) separately.
    equivariant : bool
        Project each unit's weights to a sum of 1 in every call, so that
        ``module(a * x + b) == a * module(x) + b`` for ``a > 0``, whatever the optimizer does.
    device, dtype : optional
        Those of the parameters.

    Attributes
    ----------
    weight : Parameter, shape (K, h, w) or (C_out, K, C_in, h, w)
    bias : Parameter, shape (K,) or (C_out, K), or None

    Examples
    --------
    >>> Convex(window=5, units=9)(torch.rand(8, 3, 32, 32)).shape
    torch.Size([8, 3, 32, 32])
    >>> Convex(5, 6, input_channels=3, output_channels=6)(torch.rand(8, 3, 32, 32)).shape
    torch.Size([8, 6, 32, 32])
    """

    _is_concave = False


class Concave(_Maxout):
    """The minimum of `units` linear filters. It starts as a flat erosion.

    Parameters
    ----------
    window, units, bias, mode, cval, start, input_channels, output_channels, equivariant
    device, dtype
        As for `Convex`.
    """

    _is_concave = True


class _Morphology(nn.Module):
    _steps: ClassVar[tuple[bool, ...]]
    structure: Tensor

    def __init__(
        self,
        window: Size | None = None,
        *,
        footprint: Footprint | None = None,
        mode: str = "reflect",
        cval: float = 0.0,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if window is not None and footprint is not None:
            raise ArgumentError("window", "cannot be combined with footprint")
        self.mode, self.cval = check_border_mode(mode), check_real("cval", cval)
        # Not a buffer: it stays on the CPU, where the flat kernel's planner reads it.
        self.footprint = None if footprint is None else check_footprint(footprint).cpu()
        if self.footprint is not None:
            window = self.footprint.shape[0], self.footprint.shape[1]
        self.window = check_window("window", 3 if window is None else window)
        heights = torch.empty(self.window, device=device, dtype=dtype)
        if self.footprint is None:
            self.structure = nn.Parameter(heights)
        else:
            self.structure = nn.Buffer(heights, persistent=False)
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Make the element flat."""
        if self.footprint is None:
            self.structure.zero_()
        else:
            self.structure.copy_(make_flat_structure(self.footprint, self.structure.device))

    def forward(self, input: Tensor) -> Tensor:
        element = self.structure, self.footprint
        return _functional.apply_morphology(self._steps, input, *element, self.mode, self.cval)

    def extra_repr(self) -> str:
        element = f"window={self.window}" if self.footprint is None else f"footprint={self.window}"
        return f"{element}, mode={self.mode!r}"


class Dilation(_Morphology):
    """A grey dilation of every plane of (..., H, W), by a fixed or a learned element.

    Parameters
    ----------
    window : int or (int, int), optional
        The shape of a learned element, whose heights start at 0. The default is 3.
    footprint : Tensor or array_like, shape (h, w), optional
        A fixed flat element, instead of `window`. The module then has no parameters.
    mode, cval
        As for `convex_filter`.
    device, dtype : optional
        Those of `structure`.

    Attributes
    ----------
    structure : Parameter, shape (h, w)
        The heights. With `footprint`, it is a buffer of 0 and -inf.

    Examples
    --------
    >>> Dilation(footprint=[[1, 0, 1]])(torch.tensor([[0.0, 0, 5, 0, 0]]))
    tensor([[0., 5., 0., 5., 0.]])
    """

    _steps = _functional.DILATION


class Erosion(_Morphology):
    """A grey erosion.

    Parameters
    ----------
    window, footprint, mode, cval, device, dtype
        As for `Dilation`.
    """

    _steps = _functional.EROSION


class Opening(_Morphology):
    """An erosion, then a dilation by the same element.

    Parameters
    ----------
    window, footprint, mode, cval, device, dtype
        As for `Dilation`.
    """

    _steps = _functional.OPENING


class Closing(_Morphology):
    """A dilation, then an erosion by the same element.

    Parameters
    ----------
    window, footprint, mode, cval, device, dtype
        As for `Dilation`.
    """

    _steps = _functional.CLOSING
