"""The public `WOperator` class."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from functools import partial
from typing import Any, Self, overload

from numpy.typing import ArrayLike

from maxmorph._backend.dask_interop import map_chunks
from maxmorph._backend.dispatch import dispatch
from maxmorph._io import model_archive
from maxmorph._utils.errors import ArgumentError
from maxmorph._utils.progress import show_progress
from maxmorph._utils.typing import Array, ChannelAxis, ForeignArray, Seed, StrPath
from maxmorph._utils.validation import check_data_range_argument, check_positive, make_generator
from maxmorph._w_operator.config import OperatorConfig, check_decision_threshold
from maxmorph._w_operator.inference import FittedState
from maxmorph._w_operator.serialization import decode_operator, encode_operator

_PARAMETER_NAMES = tuple(field.name for field in dataclasses.fields(OperatorConfig))


class WOperator:
    """An image operator that classifies each pixel from features of its neighbourhood.

    It follows scikit-learn's conventions for parameters, `clone` and `NotFittedError`.

    Parameters
    ----------
    window : int, (int, int) or footprint, optional
        The window of features that are given by name. With "auto", that of the raw pixels.
    features : "auto", str, Feature or a list of str and Feature, default "auto"
        Objects of `maxmorph.features`, or their names in lower case. "auto" selects features by
        cross-validation.
    learner : {"boosting", "forest", "tree"} or a scikit-learn classifier, default "boosting"
    levels : int, optional
        From 1 to 4. Each level is stacked on the previous one's probabilities. By default boosting
        on automatic features has two, or three for binary images, unless the labels are sparse or
        one level makes no errors.
    trees : int, optional
        The number of boosting iterations of the last level, or of trees in a forest.
    samples : int, optional
        The approximate number of pixels on which a level is fitted.
    memory : int, default 2**30
        Bytes for the table of samples and the learner's copies of it. It may lower `samples`.

    Examples
    --------
    >>> import numpy as np
    >>> image = np.random.default_rng(0).random((40, 40)) < 0.5
    >>> left_edges = image & ~np.roll(image, 1, axis=1)
    >>> op = WOperator(3, "raw", "tree").fit(image[:, 1:], left_edges[:, 1:], rng=0)
    >>> op([[0, 1, 1, 0, 1]]).astype(int)
    array([[0, 1, 0, 0, 1]])
    """

    def __init__(
        self,
        window: Any = None,
        features: Any = "auto",
        learner: Any = "boosting",
        *,
        levels: int | None = None,
        trees: int | None = None,
        samples: int | None = None,
        memory: int = 2**30,
    ) -> None:
        # Stored unmodified, as sklearn.base.clone requires.
        self.window, self.features, self.learner = window, features, learner
        self.levels, self.trees, self.samples, self.memory = levels, trees, samples, memory
        self._state: FittedState | None = None
        self._build_config()  # rejects invalid arguments now, and not only in fit

    def _build_config(self) -> OperatorConfig:
        return OperatorConfig(**self.get_params(deep=False))

    def __repr__(self) -> str:
        defaults, parameters = vars(OperatorConfig()), vars(self._build_config())
        changed = [f"{name}={x!r}" for name, x in parameters.items() if x != defaults[name]]
        return f"WOperator({', '.join(changed)})"

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the constructor's arguments by name.

        Parameters
        ----------
        deep : bool, default True
            Include the parameters of a scikit-learn `learner`, as ``learner__<name>``.
        """
        parameters = {name: getattr(self, name) for name in _PARAMETER_NAMES}
        if deep and hasattr(self.learner, "get_params"):
            parameters |= {f"learner__{key}": x for key, x in self.learner.get_params().items()}
        return parameters

    def set_params(self, **parameters: Any) -> Self:
        """Set constructor arguments for the next `fit`, and return the operator.

        Parameters
        ----------
        **parameters
            By the names that `get_params` returns.
        """
        own = {name: x for name, x in parameters.items() if name in _PARAMETER_NAMES}
        learner = OperatorConfig(**self.get_params(deep=False) | own).learner
        nested = {name: x for name, x in parameters.items() if name not in own}
        for name in nested:
            if not name.startswith("learner__") or not hasattr(learner, "set_params"):
                raise ArgumentError(
                    name, f"is not a parameter; expected one of {', '.join(self.get_params())}"
                )
        if nested:
            learner.set_params(**{name.removeprefix("learner__"): x for name, x in nested.items()})
        vars(self).update(own)
        return self

    def __sklearn_is_fitted__(self) -> bool:
        return self._state is not None

    def __sklearn_tags__(self) -> Any:
        from sklearn.utils import Tags, TargetTags

        return Tags(estimator_type=None, target_tags=TargetTags(required=True))

    def fit(
        self,
        inputs: Any,
        targets: Any,
        masks: Any = None,
        *,
        ignore_label: Any = None,
        seconds: float | None = None,
        rng: Seed = None,
        data_range: float | None = None,
        channel_axis: ChannelAxis = "auto",
        progress: bool | None = None,
    ) -> Self:
        """Fit the operator to labelled images, discarding any earlier fit, and return it.

        Parameters
        ----------
        inputs : array_like or list of array_like
            Binary, grey or colour images of any sizes.
        targets : array_like or list of array_like
            Their label images, with 2 to 32 classes: bools, numbers or colours.
        masks : array_like or list of array_like, optional
            Nonzero where a target is valid, such as a field of view.
        ignore_label : number or colour, optional
            The value of unlabelled pixels in `targets`, such as 0 around scribbles. It may be NaN.
        seconds : float, optional
            A wall-clock budget for the whole fit. Samples, candidates and trees are reduced to
            meet it, so the result then depends on the machine's speed.
        rng : int or numpy.random.Generator, optional
            The source of randomness for sampling and for the learner.
        data_range : float, optional
            The value of full intensity. It is needed only to relate images of different dtypes or
            scales: the scale and offset of the features come from `inputs`.
        channel_axis : int, None or "auto", default "auto"
            With "auto", a last axis of 1, 3 or 4 holds channels, and a constant fourth channel is
            ignored as alpha.
        progress : bool, optional
            Whether to show a progress bar. By default it is shown on a terminal.
        """
        # Imported here, because applying a saved operator does not need the training code.
        from maxmorph._w_operator.training.budget import TimeBudget
        from maxmorph._w_operator.training.dataset import TrainingSet
        from maxmorph._w_operator.training.fit import fit_operator

        budget = TimeBudget(math.inf if seconds is None else check_positive("seconds", seconds))
        config, generator = self._build_config(), make_generator(rng)
        data_range = check_data_range_argument(data_range)
        dataset = TrainingSet(inputs, targets, masks, ignore_label, data_range, channel_axis)
        with show_progress(progress, "Learning") as report_progress:
            self._state = fit_operator(dataset, config, generator, budget, report_progress)
        return self

    def _get_state(self) -> FittedState:
        if self._state is None:
            from sklearn.exceptions import NotFittedError

            raise NotFittedError("this WOperator is not fitted yet: call fit first")
        return self._state

    @property
    def classes_(self) -> Array:
        """The label values in ascending order; for colours, one row each."""
        return self._get_state().classes.copy()

    @property
    def threshold_(self) -> float | None:
        """The probability above which `predict` returns ``classes_[1]``; None for more classes.

        Assign a value between 0 and 1 to trade precision against recall. It is saved.
        """
        return self._get_state().decision_threshold

    @threshold_.setter
    def threshold_(self, value: float) -> None:
        state = self._get_state()
        threshold = check_decision_threshold("threshold_", value, len(state.classes))
        self._state = dataclasses.replace(state, decision_threshold=threshold)

    @property
    def importances_(self) -> list[dict[str, float]]:
        """For each level, each feature's fraction of the total split gain."""
        return [dict(importances) for importances in self._get_state().importances]

    @property
    def input_channels(self) -> int:
        """The number of channels of the training images."""
        return self._get_state().input_spec.channel_count

    @property
    def data_ranges(self) -> dict[str, float]:
        """The value of full intensity for each dtype among the training images."""
        return dict(self._get_state().input_spec.data_ranges)

    @property
    def halo(self) -> int:
        """The largest distance from a pixel at which the input affects its label."""
        return self._get_state().schedule.halo

    def summary(self) -> str:
        """Return a report of the feature selection and of each feature's importance."""
        return self._get_state().format_summary()

    @overload
    def predict(
        self,
        image: ForeignArray,
        mask: ArrayLike | None = ...,
        *,
        data_range: float | None = ...,
        channel_axis: ChannelAxis = ...,
    ) -> ForeignArray: ...
    @overload
    def predict(
        self,
        image: ArrayLike,
        mask: ArrayLike | None = ...,
        *,
        data_range: float | None = ...,
        channel_axis: ChannelAxis = ...,
    ) -> Array: ...
    def predict(
        self,
        image: Any,
        mask: ArrayLike | None = None,
        *,
        data_range: float | None = None,
        channel_axis: ChannelAxis = "auto",
    ) -> Any:
        """Return each pixel's label. Calling the operator does the same.

        Parameters
        ----------
        image : array_like, torch.Tensor, dask.array.Array or xarray.DataArray
            On the CPU, of the kind seen in `fit`. Leading axes are a batch.
        mask : array_like, optional
            Where it is zero, the result is the background: the targets' most frequent label.
        data_range : float, optional
            The value of full intensity, for an image on another scale than the training images.
            By default it is that of `data_ranges`, or else the dtype's maximum, or 1 for floats.
        channel_axis : int, None or "auto", default "auto"
            As in `fit`.

        Returns
        -------
        array
            Values of `classes_`, in the library of `image`. A Dask array is labelled lazily.
        """
        return self._dispatch_prediction(image, mask, data_range, channel_axis, return_proba=False)

    __call__ = predict

    @overload
    def predict_proba(
        self,
        image: ForeignArray,
        mask: ArrayLike | None = ...,
        *,
        data_range: float | None = ...,
        channel_axis: ChannelAxis = ...,
    ) -> ForeignArray: ...
    @overload
    def predict_proba(
        self,
        image: ArrayLike,
        mask: ArrayLike | None = ...,
        *,
        data_range: float | None = ...,
        channel_axis: ChannelAxis = ...,
    ) -> Array: ...
    def predict_proba(
        self,
        image: Any,
        mask: ArrayLike | None = None,
        *,
        data_range: float | None = None,
        channel_axis: ChannelAxis = "auto",
    ) -> Any:
        """Return each pixel's class probabilities, which do not depend on `threshold_`.

        Parameters
        ----------
        image, mask, data_range, channel_axis
            As in `predict`.

        Returns
        -------
        array of float32
            With a last axis in the order of `classes_`.
        """
        return self._dispatch_prediction(image, mask, data_range, channel_axis, return_proba=True)

    def _dispatch_prediction(
        self,
        image: Any,
        mask: ArrayLike | None,
        data_range: float | None,
        channel_axis: ChannelAxis,
        return_proba: bool,
    ) -> Any:
        state, data_range = self._get_state(), check_data_range_argument(data_range)
        predict = partial(state.predict, data_range=data_range, return_proba=return_proba)

        def predict_lazily(image: Any, mask: Any, channel_axis: ChannelAxis) -> Any:
            chunk_range = state.input_spec.resolve_lazy_range(image.dtype, data_range)
            predict_chunk = partial(predict, data_range=chunk_range, is_chunk=True)
            return map_chunks(predict_chunk, image, self.halo, channel_axis, mask=mask)

        return dispatch(
            predict,
            image,
            {"mask": mask, "channel_axis": channel_axis},
            map_dask=predict_lazily,
            result_dimension="class" if return_proba else "label",
        )

    def save(self, path: StrPath) -> None:
        """Write the operator to a file that `maxmorph.load` opens.

        Parameters
        ----------
        path : str or os.PathLike
            It must end in ``.npz``.
        """
        model_archive.write_archive(path, *serialize_operator(self))

    @classmethod
    def _restore(cls, header: Mapping[str, Any], arrays: Mapping[str, Array]) -> WOperator:
        return deserialize_operator(header, arrays)


def serialize_operator(operator: WOperator) -> tuple[dict[str, Any], dict[str, Array]]:
    """Return the JSON header and the arrays of a fitted operator."""
    return encode_operator(operator._get_state())


def deserialize_operator(header: Mapping[str, Any], arrays: Mapping[str, Array]) -> WOperator:
    """Invert `serialize_operator`."""
    state = decode_operator(header, arrays)
    operator = WOperator(**vars(state.config))
    operator._state = state
    return operator
