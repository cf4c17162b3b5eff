"""The validated constructor arguments of `WOperator`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from maxmorph._utils.errors import Argument, ArgumentError, ArgumentTypeError
from maxmorph._utils.validation import check_choice, check_int, check_real
from maxmorph._w_operator.levels import MAX_LEVELS
from maxmorph.features import FEATURE_CLASSES, Feature
from maxmorph.features._base import get_root_source
from maxmorph.features._parameters import check_window

LEARNER_NAMES = ("boosting", "forest", "tree")
MAX_TREES = 10_000


def check_decision_threshold(name: str, value: object, class_count: int) -> float | None:
    if class_count != 2:
        if value is not None:
            raise ArgumentError(name, f"requires two classes, not {class_count}")
        return None
    if not 0 < (threshold := check_real(name, value)) < 1:
        raise ArgumentError(name, f"must be above 0 and below 1, not {threshold}")
    return threshold


@dataclass(frozen=True)
class OperatorConfig:
    window: Any = None
    features: Any = "auto"
    learner: Any = "boosting"
    levels: int | None = None
    trees: int | None = None
    samples: int | None = None
    memory: int = 2**30

    def __post_init__(self) -> None:
        def set_field(name: str, value: Any) -> None:
            object.__setattr__(self, name, value)

        if self.window is not None:
            set_field("window", check_window("window", self.window))
        for name, minimum, maximum in (
            ("levels", 1, MAX_LEVELS),
            ("trees", 1, MAX_TREES),
            ("samples", 100, None),
        ):
            if getattr(self, name) is not None:
                set_field(name, check_int(name, getattr(self, name), minimum, maximum))
        set_field("memory", check_int("memory", self.memory))
        if isinstance(self.features, list):
            set_field("features", tuple(self.features))
        self._check_learner()
        if not self.selects_features:
            self._check_features()

    @property
    def selects_features(self) -> bool:
        return isinstance(self.features, str) and self.features == "auto"

    def build_features(self) -> list[Feature]:
        """Return `features` as objects; those given by name take `window`."""
        items = self.features if isinstance(self.features, tuple) else [self.features]
        options = {} if self.window is None else {"window": self.window}
        if options and all(isinstance(item, Feature) for item in items):
            raise ArgumentError("window", "is for features given by name; give each object its own")
        return [
            item
            if isinstance(item, Feature)
            else FEATURE_CLASSES[check_choice("features", item, FEATURE_CLASSES)](**options)
            for item in items
        ]

    def _check_learner(self) -> None:
        if isinstance(self.learner, str):
            check_choice("learner", self.learner, LEARNER_NAMES)
        elif isinstance(self.learner, type) or not hasattr(self.learner, "predict"):
            raise ArgumentTypeError(
                "learner",
                f"must be one of {', '.join(map(repr, LEARNER_NAMES))} or an instance of a "
                f"scikit-learn classifier, not {self.learner!r}",
            )
        if self.trees is not None and self.learner not in ("boosting", "forest"):
            raise ArgumentError(
                "trees",
                "requires",
                Argument("learner"),
                f"boosting or forest, not {self.learner!r}",
            )

    def _check_features(self) -> None:
        sources = {get_root_source(feature) for feature in self.build_features()}
        if not sources - {"guess"}:
            raise ArgumentError("features", "must hold at least one feature of the input image")
        if self.levels == 1 and "guess" in sources:
            raise ArgumentError("features", "with of='guess' require at least 2 levels, not 1")
