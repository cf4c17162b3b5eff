"""The sweep's cases for operators, against the library that fitted their trees."""

from collections.abc import Iterator
from functools import partial
from unittest import mock

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import maxmorph as mm
from bench.sweep.case import Case, Comparison, ImageSpec, make_agreement_check, sample_combinations
from maxmorph._w_operator.training import learners


def make_comparison(spec: ImageSpec, learner: str, window: int) -> Comparison:
    """maxmorph starts from the image, and the baseline from extracted windows."""
    example = ImageSpec("small", (150, 150), spec.dtype, spec.seed + 1).make_array()
    target = example > mm.ndimage.grey_opening(example, 7) + spec.data_range / 50
    converter_name = "convert_lightgbm" if learner == "boosting" else "convert_scikit_learn"
    with mock.patch.object(
        learners, converter_name, wraps=getattr(learners, converter_name)
    ) as spy:
        operator = mm.WOperator(window, "raw", learner).fit(
            example, target, rng=0, data_range=spec.data_range
        )
    model, image = spy.call_args.args[0], spec.make_array()

    low, high = map(np.float32, operator._get_state().input_spec.get_limits(image.dtype))
    levels = np.rint((image.astype(np.float32).clip(low, high) - low) * (255 / (high - low)))
    pads = [(window // 2 * (axis in spec.axes),) * 2 for axis in range(image.ndim)]
    windows = sliding_window_view(np.pad(levels, pads, "symmetric"), (window,) * 2, spec.axes)
    table = windows.reshape(-1, window**2)
    baseline, options = "scikit-learn", {}
    if learner == "boosting":
        baseline, options = "LightGBM", {"num_threads": mm.get_num_threads()}
    baselines = {baseline: lambda: model.predict(table, **options) > 0.5}
    return Comparison(lambda: operator(image), baselines, make_agreement_check(0), image)


def generate_cases(rng: np.random.Generator) -> Iterator[Case]:
    for case in sample_combinations(
        rng,
        12,
        learner=["boosting", "tree", "forest"],
        window=[3, 5, 9, 15],
        layout=["tiny", "small", "large", "batch", "strided", "transposed"],
        dtype=["uint8", "uint16", "float32"],
    ):
        spec = ImageSpec.sample(rng, case["layout"], case["dtype"], 3e5)
        name = f"WOperator({case['window']}, raw, {case['learner']}) on {spec}"
        yield Case(
            "operators", name, partial(make_comparison, spec, case["learner"], case["window"])
        )
