"""The public class `Restorer`."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, Self, overload

from numpy.typing import ArrayLike

from maxmorph._filter_net.model import FilterNet
from maxmorph._io import model_archive
from maxmorph._restorer.inference import IDENTITY, FittedState, restore_image
from maxmorph._restorer.serialization import pack_restorer, unpack_restorer
from maxmorph._utils.typing import Array, ChannelAxis, ForeignArray, Seed, StrPath
from maxmorph._w_operator.model import WOperator

NO_IMPROVEMENT_MESSAGE = (
    "no method improved on the input in validation, so this restorer returns images unchanged"
)


class Restorer:
    """Learns to restore images from examples, and selects its method by validation.

    From pairs it compares pretrained nets, a trained net and, for sparse damage such as dust, a
    learned detector followed by inpainting. From noisy images alone it learns to denoise them.
    The identity is always a candidate, so the result is never worse than it in validation.

    Examples
    --------
    >>> import numpy as np
    >>> clean = np.add.outer(np.arange(64), np.arange(64)) / 128
    >>> noisy = clean + np.random.default_rng(0).normal(0, 0.1, clean.shape)
    >>> restorer = Restorer().fit(noisy, clean, steps=1, rng=0)
    >>> print(np.std(restorer(noisy) - clean) < 0.03)
    True
    """

    def __init__(self) -> None:
        self._state: FittedState | None = None

    def __repr__(self) -> str:
        return "Restorer()" if self._state is None else f"<Restorer: {self.method_}>"

    def fit(
        self,
        images: ArrayLike | Iterable[ArrayLike],
        targets: ArrayLike | Iterable[ArrayLike] | None = None,
        *,
        seconds: float | None = None,
        steps: int | None = None,
        rng: Seed = None,
        data_range: float | None = None,
        channel_axis: ChannelAxis = "auto",
        progress: bool | None = None,
        device: str | None = None,
    ) -> Self:
        """Train and validate the candidates, discarding any earlier fit, and return the restorer.

        Parameters
        ----------
        images : array_like or iterable of array_like
            The degraded images, on the CPU, of any dtypes and at least 16 pixels a side. Unless all
            are RGB, each channel counts as a grey image. Alpha is ignored.
        targets : array_like or iterable of array_like, optional
            The clean version of each image. Without them, training is self-supervised.
        seconds : float, optional
            The time budget: by default 120 with targets and 25 without, or none if `steps` is
            given. The fit may end sooner. A budget of a few seconds may be exceeded.
        steps : int, optional
            The maximum number of training steps of a net.
        rng : int or numpy.random.Generator, optional
            With a seed and `steps` alone, the fit is reproducible.
        data_range : float, optional
            The value of full intensity, for the scores and for inputs of other dtypes. By default
            the dtype's or, if the pixels do not fit that, their maximum.
        channel_axis : int, None or "auto"
            As for a `FilterNet`.
        progress : bool, optional
            Whether to show a progress bar. By default it is shown on a terminal and in notebooks.
        device : {"cpu", "cuda", "cuda:N"}, optional
            Where nets are trained. A detector is always trained on the CPU.

        Warns
        -----
        UserWarning
            If no candidate is better than the identity.
        """
        from maxmorph._restorer.training.fit import fit_restorer

        self._state = fit_restorer(
            images,
            targets,
            seconds=seconds,
            steps=steps,
            rng=rng,
            data_range=data_range,
            channel_axis=channel_axis,
            progress=progress,
            device=device,
        )
        if self._state.method is IDENTITY:
            warnings.warn(NO_IMPROVEMENT_MESSAGE, stacklevel=2)
        return self

    def _get_state(self) -> FittedState:
        if self._state is None:
            from sklearn.exceptions import NotFittedError

            raise NotFittedError("this Restorer is not fitted yet: call fit first")
        return self._state

    @property
    def method_(self) -> str:
        """The name of the selected candidate, such as "identity"."""
        return self._get_state().method.name

    @property
    def scores_(self) -> dict[str, float]:
        """The validation PSNR of each candidate in dB; an estimate without targets."""
        return dict(self._get_state().scores)

    @property
    def net_(self) -> FilterNet | None:
        """A copy of the selected net, which after a detector inpaints; None for the identity."""
        return copy.deepcopy(self._get_state().method.net)

    @property
    def detector_(self) -> WOperator | None:
        """A copy of the detector's operator, if the selected method has one."""
        detector = self._get_state().method.detector
        return None if detector is None else copy.copy(detector.operator)

    @property
    def input_channels(self) -> int:
        """3 for RGB images, or 1 if each channel of any image is restored on its own."""
        return self._get_state().channel_count

    @property
    def data_ranges(self) -> dict[str, float]:
        """The value of full intensity for each dtype among the training images."""
        return dict(self._get_state().data_ranges)

    @property
    def halo(self) -> int:
        """The distance along either axis at which an input pixel can affect the result."""
        method = self._get_state().method
        detector_halo = method.detector.operator.halo if method.detector else 0
        return detector_halo + (method.net.halo if method.net else 0)

    def summary(self) -> str:
        """Return a description of the selected method, with each candidate's validation score."""
        state = self._get_state()
        kind = "RGB images" if state.channel_count > 1 else "grey images or single channels"
        lines = [f"Restorer for {kind}: {self.method_}, halo {self.halo}"]
        if state.method.net is None:
            lines.append(f"{NO_IMPROVEMENT_MESSAGE.capitalize()}.")
        source = (
            "estimated from the noise level" if state.is_self_supervised else "on held-out pairs"
        )
        lines.append(f"Validation PSNR, {source}:")
        for name, score in state.scores.items():
            lines.append(f"{score:8.2f} dB  {name}{' (selected)' * (name == self.method_)}")
        return "\n".join(lines)

    @overload
    def __call__(
        self,
        image: ForeignArray,
        *,
        out: ForeignArray | None = ...,
        data_range: float | None = ...,
        channel_axis: ChannelAxis = ...,
    ) -> ForeignArray: ...
    @overload
    def __call__(
        self,
        image: ArrayLike,
        *,
        out: Array | None = ...,
        data_range: float | None = ...,
        channel_axis: ChannelAxis = ...,
    ) -> Array: ...
    def __call__(
        self,
        image: Any,
        *,
        out: Any = None,
        data_range: float | None = None,
        channel_axis: ChannelAxis = "auto",
    ) -> Any:
        """Restore an image.

        Parameters
        ----------
        image : array_like
            A Dask array is restored lazily. A method with a detector runs only on the CPU.
        out : ndarray, optional
            An array of the image's shape and dtype. It may be the image.
        data_range : float, optional
            The value of full intensity, which a detector or a net with biases needs. By default
            the one in `data_ranges`, or else the dtype's.
        channel_axis : int, None or "auto"
            As for a `FilterNet`.

        Returns
        -------
        array
            Of the image's type, shape and dtype.
        """
        return restore_image(self._get_state(), image, out, data_range, channel_axis)

    def to_net(self) -> FilterNet:
        """Return an equivalent `FilterNet`, for ONNX or PyTorch.

        Raises
        ------
        ValueError
            If the selected method has a detector.
        """
        if self._get_state().method.detector is not None:
            raise ValueError(
                "this restorer detects damage with decision trees, which have no equivalent in a "
                "net or in ONNX"
            )
        return self.net_ or FilterNet(["convex"], window=1, units=1)

    def save(self, path: StrPath) -> None:
        """Write the restorer to one file, which `maxmorph.load` opens.

        Parameters
        ----------
        path : str or path
            It must end in .npz.
        """
        model_archive.write_archive(path, *pack_restorer(self._get_state()))

    @classmethod
    def _restore(cls, header: Mapping[str, Any], arrays: Mapping[str, Array]) -> Restorer:
        restorer = cls()
        restorer._state = unpack_restorer(header, arrays)
        return restorer
