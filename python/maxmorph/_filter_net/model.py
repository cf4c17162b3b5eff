"""`FilterNet`, the public interface of maxout networks."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, overload

import numpy as np
from numpy.typing import ArrayLike

from maxmorph._arrays.axes import RGB_CHANNEL_COUNT
from maxmorph._backend.dispatch import dispatch
from maxmorph._filter_net import serialization
from maxmorph._filter_net.inference import filter_array, filter_image
from maxmorph._filter_net.initialization import check_window, make_initial_layers
from maxmorph._filter_net.layers import (
    KINDS,
    MAX_LAYERS,
    Layer,
    check_equivariant,
    get_channel_counts,
)
from maxmorph._filter_net.plan import InferencePlan, get_inference_plan
from maxmorph._io import model_archive
from maxmorph._maxout.kernels import MAX_CHANNELS, MAX_UNITS
from maxmorph._utils.errors import Argument, ArgumentError, ArgumentTypeError
from maxmorph._utils.typing import Array, ChannelAxis, ForeignArray, Seed, StrPath
from maxmorph._utils.validation import (
    check_bool,
    check_border_mode,
    check_choice,
    check_data_range_argument,
    check_int,
)

# Training and Dask support are imported at first use, which shortens the start-up of inference.
if TYPE_CHECKING:
    from maxmorph._filter_net.training.config import Degrade
    from maxmorph._filter_net.training.loop import History


class FilterNet:
    """A sequence of maxout filters that maps an image to an image of the same shape.

    Parameters
    ----------
    layers : sequence of {"convex", "concave", "dilation", "erosion"}
        The kind of each layer. Convex then concave starts as a closing, which removes dark noise;
        the reverse as an opening. A dilation or erosion learns one height for each pixel of its
        structuring element, and needs a net with one channel.
    window : int or (int, int)
        The height and width of each layer's filters.
    units : int
        K, the number of linear filters for each output channel of a layer.
    channels : int, optional
        The number of channels between layers; by default `input_channels`.
    input_channels : int
        The number of channels of the image and of the result. With 1, the channels of an image are
        filtered independently.
    skip : bool
        Whether every layer reads the image as well as the previous layer's output.
    equivariant : bool
        Whether each unit's weights sum to 1 and it has no bias, so that
        ``net(a * x + b) == a * net(x) + b`` for ``a > 0``.
    bias : bool, optional
        Whether units learn a bias. By default they do from pairs but not from a degradation, since
        a net without one works at any intensity scale.
    mode : {"reflect", "mirror", "nearest", "wrap", "constant"}
        The border mode that each layer applies to its own input; the constant is 0.
    keep_undamaged : bool
        Whether to detect the corrupted pixels, inpaint them, and leave all others unchanged.
    interpolate : bool, optional
        Whether missing pixels enter the net interpolated, or else as zeros; by default
        `equivariant`.
    start : int or sequence of int, optional
        The odd side of the flat square that each layer starts as; 1 is the identity. By default the
        first two layers of a plain one-channel net take the largest that fits, and all others 1.

    Attributes
    ----------
    layers : list of Layer
        They may be edited or replaced.
    colour_layers : list of Layer or None
        Layers with three input channels that replace `layers` for RGB images.
    fills : tuple of {"black", "white"}
        The values that `keep_undamaged` detects. `fit` takes them from the degradation or pairs.
        If it is empty, damage has any value: the layers filter every pixel, and only corrections
        that are large against the local contrast are kept.
    detects_fringe : bool
        Whether black damage with anti-aliased edges, such as text, is detected with those edges.
        It needs `interpolate`.
    trained_steps : int
        The number of steps of all fits.
    curve : list of (int, float)
        The mean squared error at a few hundred steps of all fits.
    data_ranges : dict
        The data range of the training images for each dtype, such as ``{"uint16": 4095}``.

    Examples
    --------
    >>> image = np.full((9, 9), 7, np.uint8)
    >>> image[4, 4] = 0
    >>> print(FilterNet(["convex", "concave"])(image)[4])
    [7 7 7 7 7 7 7 7 7]
    """

    def __init__(
        self,
        layers: Sequence[str] = ("convex", "concave"),
        window: int | tuple[int, int] = 11,
        units: int = 49,
        *,
        channels: int | None = None,
        input_channels: int = 1,
        skip: bool = False,
        equivariant: bool = False,
        bias: bool | None = None,
        mode: str = "reflect",
        keep_undamaged: bool = False,
        interpolate: bool | None = None,
        start: int | Sequence[int] | None = None,
    ) -> None:
        if not isinstance(layers, list | tuple):
            raise ArgumentTypeError(
                "layers", f"must be a list such as ['convex', 'concave'], not {layers!r}"
            )
        check_int("the number of layers", len(layers), 1, MAX_LAYERS)
        initial_sizes: Any = start if isinstance(start, list | tuple) else [start] * len(layers)
        if len(initial_sizes) != len(layers):
            raise ArgumentError("start", f"must have a side for each of {len(layers)} layers")
        input_channels = check_int("input_channels", input_channels, 1, MAX_CHANNELS // 2)
        channels = input_channels if channels is None else channels
        channels = check_int("channels", channels, 1, MAX_CHANNELS // 2)
        self.equivariant = check_bool("equivariant", equivariant)
        self.layers = make_initial_layers(
            [check_choice("layers", kind, KINDS) for kind in layers],
            check_window(window),
            check_int("units", units, 1, MAX_UNITS // max(channels, input_channels)),
            initial_sizes,
            channels=channels,
            input_channels=input_channels,
            skip=check_bool("skip", skip),
            equivariant=self.equivariant,
        )
        self.colour_layers: list[Layer] | None = None
        self.bias = None if bias is None else check_bool("bias", bias)
        self.mode = mode
        self.keep_undamaged = check_bool("keep_undamaged", keep_undamaged)
        self.interpolate = check_bool(
            "interpolate", equivariant if interpolate is None else interpolate
        )
        self.fills: tuple[str, ...] = ("black",)
        self.detects_fringe = False
        self.trained_steps = 0
        self.curve: list[tuple[int, float]] = []
        self.data_ranges: dict[str, float] = {}
        self._plan_cache: tuple[object, Any] | None = None
        if self.equivariant:
            if self.bias:
                raise ArgumentError("bias", "cannot be combined with", Argument("equivariant"))
            check_equivariant(self.layers, self.mode)

    @classmethod
    def alternating_sequential(
        cls,
        sizes: Sequence[int],
        window: int | tuple[int, int] = 11,
        units: int = 49,
        *,
        first: Literal["opening", "closing"] = "opening",
        **options: Any,
    ) -> FilterNet:
        """Return a net that starts as `ndimage.alternating_sequential_filter`.

        Parameters
        ----------
        sizes : sequence of int
            The odd sides of the squares. Each takes four layers.
        first : {"opening", "closing"}
            The operation that comes first for each size.
        window, units, **options
            As for the constructor.
        """
        if not isinstance(sizes, list | tuple):
            raise ArgumentTypeError("sizes", f"must be a list such as [3, 5], not {sizes!r}")
        opens_first = check_choice("first", first, ("opening", "closing")) == "opening"
        outer, inner = ("concave", "convex") if opens_first else ("convex", "concave")
        start = [size for size in sizes for _ in range(4)]
        return cls([outer, inner, inner, outer] * len(sizes), window, units, start=start, **options)

    @property
    def mode(self) -> str:
        """The border mode."""
        return self._mode

    @mode.setter
    def mode(self, mode: str) -> None:
        self._mode = check_border_mode(mode)

    @property
    def input_channels(self) -> int:
        """The number of channels that the first of `layers` reads."""
        return get_channel_counts(self.layers[0])[0]

    @property
    def channels(self) -> int:
        """The largest number of output channels of any of `layers`."""
        return max(get_channel_counts(layer)[1] for layer in self.layers[:-1] or self.layers)

    @property
    def skip(self) -> bool:
        """Whether any of `layers` after the first reads the image."""
        counts = [get_channel_counts(layer) for layer in self.layers]
        return any(later[0] > earlier[1] for earlier, later in itertools.pairwise(counts))

    @property
    def halo(self) -> int:
        """The distance, along either axis, at which an input pixel can affect a result.

        The one exception is near a hole that contains a 15×15 square of missing pixels, which an
        interpolating net, or one with `keep_undamaged`, fills from the hole's whole boundary.
        """
        return get_inference_plan(self).halo

    def __repr__(self) -> str:
        def collapse_equal(values: list[Any]) -> Any:
            return values[0] if len(set(values)) == 1 else values

        units = collapse_equal([np.shape(layer.bias)[-1] for layer in self.layers])
        window = collapse_equal([np.shape(layer.weights)[-2:] for layer in self.layers])
        options = {
            "channels": self.channels > 1 and self.channels,
            "input_channels": self.input_channels > 1 and self.input_channels,
            "skip": self.skip,
            "equivariant": self.equivariant,
        }
        text = f"FilterNet({[layer.kind for layer in self.layers]}, window={window}, units={units}"
        text += "".join(f", {name}={value}" for name, value in options.items() if value)
        text += f", bias={self.bias}, mode={self.mode!r}, keep_undamaged={self.keep_undamaged}"
        text += (
            f", interpolate={self.interpolate})" if self.interpolate != self.equivariant else ")"
        )
        if self.colour_layers:
            text += f"\nFor RGB: {self.extract_variant(RGB_CHANNEL_COUNT)!r}"
        return text

    def __getstate__(self) -> dict[str, Any]:
        # A shallow copy shares the weights, but not the containers.
        names = "layers", "colour_layers", "data_ranges"
        containers = {name: copy.copy(getattr(self, name)) for name in names}
        return vars(self) | containers | {"_plan_cache": None}

    def extract_variant(self, channel_count: int) -> FilterNet:
        """Return an independent net with only the layers that filter `channel_count` channels.

        Parameters
        ----------
        channel_count : int
            With 3, the result's `layers` are `colour_layers` if the net has those.
        """
        variant = copy.deepcopy(self)
        if variant.colour_layers and channel_count == RGB_CHANNEL_COUNT:
            variant.layers = variant.colour_layers
        variant.colour_layers = None
        return variant

    @overload
    def __call__(
        self,
        image: ForeignArray,
        *,
        out: ForeignArray | None = ...,
        missing: ArrayLike | None = ...,
        data_range: float | None = ...,
        channel_axis: ChannelAxis = ...,
    ) -> ForeignArray: ...
    @overload
    def __call__(
        self,
        image: ArrayLike,
        *,
        out: Array | None = ...,
        missing: ArrayLike | None = ...,
        data_range: float | None = ...,
        channel_axis: ChannelAxis = ...,
    ) -> Array: ...
    def __call__(
        self,
        image: Any,
        *,
        out: Any = None,
        missing: ArrayLike | None = None,
        data_range: float | None = None,
        channel_axis: ChannelAxis = "auto",
    ) -> Any:
        """Filter an image.

        Parameters
        ----------
        image : array_like
            A CuPy array or a torch tensor is filtered on its device, and a Dask array lazily.
        out : ndarray, optional
            An array of the image's shape and dtype. It may be the image.
        missing : array_like of bool, optional
            The pixels to inpaint, with or without the channel axis. It replaces the detection.
            Only these pixels change, and those that are NaN, infinite or masked.
        data_range : float, optional
            The value of full intensity, which only a net with a bias or with white damage needs.
            By default the dtype's stored range, or else its maximum, or 1 for floats.
        channel_axis : int, None or "auto"
            As for `convex_filter`. With "auto", the fourth of four channels is alpha and passes
            through; name the axis to filter it too.

        Returns
        -------
        array
            Of the image's type, shape and dtype. Integers are rounded and clipped.
        """
        plan = get_inference_plan(self)
        if type(image) is np.ndarray:  # `dispatch` would add a fifth to the time of a small image
            return filter_image(
                plan,
                image,
                out=out,
                missing=missing,
                data_range=data_range,
                channel_axis=channel_axis,
            )
        return dispatch(
            partial(filter_array, plan),
            image,
            {
                "out": out,
                "missing": missing,
                "data_range": data_range,
                "channel_axis": channel_axis,
            },
            map_dask=partial(_filter_dask_array, plan),
            keeps_dtype=True,
            accepts_masked=True,
        )

    def fit(
        self,
        images: ArrayLike | Iterable[ArrayLike],
        targets: ArrayLike | Iterable[ArrayLike] | None = None,
        *,
        degrade: Degrade | None = None,
        steps: int | None = None,
        seconds: float | None = None,
        loss: str = "squared",
        validation: float | None = None,
        checkpoint: StrPath | None = None,
        optimizer: str | None = None,
        learning_rate: float | None = None,
        patch: int = 64,
        batch: int = 16,
        rng: Seed = None,
        data_range: float | None = None,
        channel_axis: ChannelAxis = "auto",
        progress: bool | None = None,
        device: str | None = None,
    ) -> History:
        """Minimise the error on random patches, starting from the current weights.

        `colour_layers` are trained afterwards on the RGB images, or removed if there are none.

        Parameters
        ----------
        images : array or iterable of arrays
            Of any sizes and dtypes. Alpha is ignored. For a net with one input channel, each
            channel counts as a grey image.
        targets : array or iterable of arrays, optional
            The expected result for each image. Give either this or `degrade`.
        degrade : degradation or function, optional
            A corruption that is sampled at each step, and that the net learns to invert. A function
            takes a float32 patch from 0 to 1, (H, W) or (H, W, C), and a generator if it has a
            parameter `rng`.
        steps, seconds : number, optional
            The fit ends at the first of these limits, or with neither after 10,000 steps.
        loss : {"squared", "absolute", "rms"}
            "rms" is each patch's root mean square, which balances light and heavy corruption.
        validation : float, optional
            The fraction of the images to hold out. The net keeps the weights that are best on them.
        checkpoint : path, optional
            An .npz file for the state of the fit. If it exists, the same call resumes from it.
        optimizer : {"full", "eigenbasis", "diagonal"}, optional
            Full-matrix Adagrad, the default for one channel; diagonal Adagrad in that matrix's
            eigenbasis, the default for several; or the paper's plain diagonal form, which needs
            far more steps.
        learning_rate : float, optional
            By default one that suits the optimizer, and a fifth of that for a trained net.
        patch, batch : int
            Each step takes `batch` squares of side `patch`, or as many pixels in smaller patches
            where an image is smaller.
        rng : int or numpy.random.Generator, optional
            With a seed and without `seconds`, any number of threads gives the same bits.
        data_range, channel_axis
            As for a call.
        progress : bool, optional
            Whether to show a progress bar. By default it is shown on a terminal and in notebooks.
        device : {"cpu", "cuda", "cuda:N"}, optional
            Where to train; by default where the images are. The layers end up as NumPy arrays.

        Returns
        -------
        History
            With `loss`, `seconds` and `validation`, for `layers`.

        Raises
        ------
        FloatingPointError
            If the loss diverges. Then, as after Ctrl-C, the net has its last valid weights.
        """
        from maxmorph._filter_net.training.config import make_training_config
        from maxmorph._filter_net.training.dataset import make_dataset
        from maxmorph._filter_net.training.fit import fit_net

        if (targets is None) == (degrade is None):
            raise ValueError("fit needs either targets or degrade, such as degrade=Pepper(0.5)")
        config = make_training_config(
            degrade=degrade,
            steps=steps,
            seconds=seconds,
            loss=loss,
            optimizer=optimizer,
            learning_rate=learning_rate,
            patch=patch,
            batch=batch,
            validation=validation,
        )
        return fit_net(
            self,
            make_dataset(images, targets, channel_axis, self.input_channels),
            config,
            data_range=check_data_range_argument(data_range),
            device_name=device,
            checkpoint=checkpoint,
            rng=rng,
            progress=progress,
        )

    def wins(
        self,
        images: ArrayLike | Iterable[ArrayLike],
        *,
        data_range: float | None = None,
        channel_axis: ChannelAxis = "auto",
    ) -> list[Array]:
        """Measure the fraction of the pixels at which each unit of `layers` is selected.

        Parameters
        ----------
        images : array or iterable of arrays
            Typical inputs.
        data_range, channel_axis
            As for a call.

        Returns
        -------
        list of ndarray
            For each layer, of the shape of its bias. The last axis sums to 1.
        """
        from maxmorph._filter_net.pruning import compute_usage_fractions

        return compute_usage_fractions(self, images, data_range, channel_axis)

    def prune(
        self,
        images: ArrayLike | Iterable[ArrayLike],
        *,
        data_range: float | None = None,
        channel_axis: ChannelAxis = "auto",
    ) -> int:
        """Remove the units that are never selected. The results on `images` do not change.

        The output channels of a layer have equally many units, so each keeps as many as the one
        that uses most. `colour_layers` are pruned by the RGB images, if there are any.

        Parameters
        ----------
        images : array or iterable of arrays
            Many typical inputs.
        data_range, channel_axis
            As for a call.

        Returns
        -------
        int
            The number of removed units.
        """
        from maxmorph._filter_net.pruning import prune_net

        return prune_net(self, images, data_range, channel_axis)

    def save(self, path: StrPath) -> None:
        """Write the net to a file that `maxmorph.load` opens.

        Parameters
        ----------
        path : str or path-like
            It must end in .npz. An existing file is replaced atomically.
        """
        header, arrays = serialization.pack_net(self)
        self._restore(header, arrays)  # raises if edited attributes would make the file unloadable
        model_archive.write_archive(path, header, arrays)

    @classmethod
    def _restore(cls, header: Mapping[str, Any], arrays: Mapping[str, Array]) -> FilterNet:
        return serialization.unpack_net(header, arrays, cls)


def _filter_dask_array(plan: InferencePlan, image: Any, **arguments: Any) -> Any:
    from maxmorph._filter_net.dask_inference import filter_dask_array

    return filter_dask_array(plan, image, **arguments)
