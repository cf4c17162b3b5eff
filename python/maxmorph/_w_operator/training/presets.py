"""Every tuned constant of the fit. There is one preset for each kind of training set."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple


class BoostingParams(NamedTuple):
    tree_count: int
    learning_rate: float
    leaf_count: int = 31
    stacked_leaf_count: int = 31  # in the levels before the last
    lambda_l2: float = 3
    lambda_l2_rows: int = 20_000  # lambda_l2 shrinks in proportion for fewer rows than this
    max_bin: int = 255
    binning_sample_count: int = 20_000
    # Each tree sees about this many features, and at least this fraction of them.
    features_per_tree: int = 30
    min_feature_fraction: float = 0.25
    node_feature_fraction: float = 1.0
    has_random_thresholds: bool = False
    # A leaf holds at least this many rows, or this fraction of them if that is fewer.
    min_leaf_rows: int = 20
    min_leaf_fraction: float = 1 / 500
    max_delta_step: float = 4  # the first steps for a rare class would overshoot
    merges_duplicates: bool = False
    # The limits of trading trees for learning rate under a time budget.
    min_tree_count: int = 10
    max_learning_rate: float = 0.5

    def reduce_trees(self, tree_count: int) -> BoostingParams:
        """Return fewer trees with proportionally larger steps, so that the model converges."""
        tree_count = min(max(tree_count, self.min_tree_count), self.tree_count)
        rate = min(self.learning_rate * (self.tree_count / tree_count), self.max_learning_rate)
        return self._replace(tree_count=tree_count, learning_rate=rate)


@dataclass(frozen=True, kw_only=True)
class Preset:
    # Levels
    boosting: BoostingParams  # on features that the user gives
    auto_boosting: BoostingParams  # of the last level on automatic features
    forest_tree_count: int = 50
    sample_count: int = 400_000
    auto_sample_count: int = 200_000
    non_tree_sample_count: int = 50_000

    # Selection
    fold_count: int = 3
    selection_boosting: BoostingParams
    selection_sample_count: int = 40_000
    source_sample_count: int = 18_000
    selection_area: int = 6_000_000  # pixels on which candidates are computed
    min_gain: float = 0.02  # a fraction of the loss: about the noise of resampling the pixels
    # To replace the favoured filter bank. Raw intensities can tell a few images apart by chance.
    min_bank_gain: float = 0.1
    min_invariant_gain: float = 0.4  # of the invariant bank, in images without a background
    min_pooled_gain: float = 0.5  # of raw pixels, on the images that the models were fitted on
    negligible_loss: float = 0.004  # as a fraction of the loss of predicting class frequencies
    noise_floor_quantile: float = 0.002
    min_noise_floor: float = 0.004

    # Stacking. The levels before the last are fitted once per fold, and so are smaller.
    auto_level_count: int = 2
    stacked_tree_fraction: float = 0.5
    stacked_rate_factor: float = 1.8
    stacked_sample_fraction: float = 0.5
    stacked_area: int = 12_000_000
    last_level_area: int = 24_000_000
    min_sampling_priority: float = 0.02

    # Thresholds
    min_decision_threshold: float = 1 / 3
    early_exit_miss_rate: float = 0.04  # of each foreground class
    min_early_exit_threshold: float = 0.96

    # Time budgets: below `full_size_seconds`, sample counts and areas shrink in proportion.
    full_size_seconds: float = 20
    # Fractions of the time that remains when the step starts.
    selection_time_fraction: float = 0.35
    selection_cutoff_fraction: float = 0.55  # for the one comparison that may overrun
    noise_floor_time_fraction: float = 0.05
    sampling_time_fraction: float = 0.4
    boosting_time_fraction: float = 0.95


# Exact binary patterns need large trees and little regularization; noisy intensities the opposite.
BINARY_PRESET = Preset(
    boosting=BoostingParams(200, 0.1, merges_duplicates=True),
    auto_boosting=BoostingParams(
        200,
        0.1,
        lambda_l2=1,
        max_bin=63,
        features_per_tree=20,
        min_feature_fraction=0.15,
        merges_duplicates=True,
    ),
    selection_boosting=BoostingParams(30, 0.4, lambda_l2=1, max_bin=31),
    auto_level_count=3,
    negligible_loss=0.0001,
)
INTENSITY_PRESET = Preset(
    boosting=BoostingParams(200, 0.1, lambda_l2=30),
    auto_boosting=BoostingParams(120, 0.12, stacked_leaf_count=16, lambda_l2=10, max_bin=127),
    selection_boosting=BoostingParams(30, 0.35, leaf_count=16, lambda_l2=20, max_bin=63),
)
# Scribbles are separable in many ways. Averaging random splits favours a wide margin.
SPARSE_PRESET = replace(
    INTENSITY_PRESET,
    auto_boosting=BoostingParams(
        150,
        0.1,
        leaf_count=16,
        lambda_l2=30,
        min_feature_fraction=1,
        node_feature_fraction=0.15,
        has_random_thresholds=True,
        min_leaf_rows=3,
        min_leaf_fraction=1 / 100,
    ),
)
# Labels are sparse if they cover at most this fraction of the pixels, and at most this many.
MAX_SPARSE_FRACTION, MAX_SPARSE_COUNT = 0.1, 30_000
# Images have a background if one class covers this fraction of the labelled pixels.
MIN_BACKGROUND_FRACTION = 0.7
# The other classes are thin if an erosion by this square leaves at most this fraction of them.
THIN_EROSION_SIZE, MAX_THIN_CORE_FRACTION = 5, 0.25
# The summary suggests `ignore_label` if one label covers this fraction of the pixels.
DOMINANT_LABEL_FRACTION = 0.95
# It suspects an instance mask if this many labels are one connected component each.
MIN_INSTANCE_COUNT = 8


class AugmentationPreset(NamedTuple):
    # The ranges of log-uniform factors.
    gamma: tuple[float, float] = (0.6, 1.65)
    contrast: tuple[float, float] = (0.6, 1.25)
    brightness: tuple[float, float] = (0.75, 1.25)
    noise_level: tuple[float, float] = (0.15, 0.7)  # of the contrast between the classes
    noise_grain: tuple[float, float] = (1, 10)  # in pixels, from paper texture to stains
    noise_probability: float = 0.3
    max_noise_image_count: int = 6
    max_image_count: int = 20  # more images vary enough, and augmenting them costs accuracy
    margin: int = 176  # context around the tile; the automatic features see little more
    # A fraction of the loss. The small model of the selection loses up to this much to the added
    # variety, and far more to an augmentation that changes the true labels.
    tolerance: float = 0.2
    noise_tolerance: float = 0.4  # held-out images cannot show the benefit for other textures
    # Each copy of a group is augmented independently. There are enough copies for about this
    # many groups, or for the requested samples.
    group_count: int = 160
    max_copy_count: int = 16


class ScalingPreset(NamedTuple):
    sample_count: int = 20_000
    image_tail: float = 0.001  # the fraction of an image that may be clipped at each end
    class_tail: float = 0.01  # the same for the pixels of one class
    min_nominal_span: float = 0.25  # data that spans less of `data_range` is stretched
    headroom: float = 0.25  # as a fraction of the span
    max_zero_distance: float = 1  # in spans


AUGMENTATION_PRESET = AugmentationPreset()
SCALING_PRESET = ScalingPreset()
