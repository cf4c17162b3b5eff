from collections.abc import Callable, Sequence

from maxmorph._morphology.stages import Stage
from maxmorph._utils.typing import Array

type _Frame = tuple[Array, int, int, int, int]
type _WeightedSum = tuple[Sequence[tuple[int, int, int, float]], float]
type _FeatureView = tuple[Array, Array, Array, tuple[int, int]]

def maxout_forward(
    image: Array,
    missing: Array | None,
    layers: Sequence[object],  # each a _maxout.kernels.LayerSpec
    mode: str,
    cval: float,
    output: Array,
    argmax_indices: Array | None,
    context: None,
    /,
) -> None: ...
def maxout_backward(
    image: Array,
    layer: object,
    mode: str,
    cval: float,
    output_gradient: Array,
    argmax_indices: Array,
    weight_gradient: Array | None,
    bias_gradient: Array,
    padded_input_gradient: Array | None,
    input_gradient_channels: int,
    context: None,
    /,
) -> None: ...
def random_normal(seed: int, step: Array, values: Array, context: None, /) -> None: ...
def random_poisson(seed: int, step: Array, values: Array, context: None, /) -> None: ...
def random_uniform(seed: int, step: Array, values: Array, context: None, /) -> None: ...
def sample_patches(
    seed: int,
    step: Array,
    planes: Array,
    pool: Array,
    scale: float,
    flip: bool,
    halo: int,
    wraps: bool,
    patches: Array,
    loss_mask: Array | None,
    context: None,
    /,
) -> None: ...
def morphology(image: Array, stages: Sequence[Stage], out: Array, context: None, /) -> None: ...

class MorphologyPlan:
    def __init__(
        self,
        chains: Sequence[Sequence[Stage]],
        rank: int | None = None,
        method: str = "fastest",
        on_nan: Callable[[Array, Array], None] | None = None,
    ) -> None: ...
    def run(self, image: Array, out: Array | None, /) -> Array: ...

def propagate_frontier(
    image: Array, stage: Stage, changed: Array, mask: Array | None, iterations: int, /
) -> None: ...
def propagate_seeds(
    mask: Array,
    shape: bytes,
    steps: bytes,
    seeds: Array | None,
    invert: bool,
    invert_mask: bool,
    border_axes: int,
    output: Array,
    /,
) -> None: ...
def label_components(image: Array, shape: bytes, steps: bytes, output: Array, /) -> int: ...
def remove_small_components(
    image: Array, shape: bytes, steps: bytes, max_size: int, invert: bool, output: Array, /
) -> None: ...
def remove_small_labels(
    labels: Array, label_limit: int, max_size: int, output: Array, /
) -> None: ...
def compute_euclidean_transform(
    image: Array, spacings: bytes, distances: Array | None, indices: Array | None, /
) -> bool: ...
def compute_chamfer_transform(
    image: Array,
    shape: bytes,
    steps: bytes,
    prefers_last: bool,
    distances: Array,
    indices: Array | None,
    /,
) -> None: ...
def reconstruct_by_dilation(values: Array, mask: Array, margin: int, offsets: bytes, /) -> None: ...
def compute_stencil(
    sources: dict[int, tuple[Array, int, int]],
    operation: str,
    a: _WeightedSum,
    b: _WeightedSum,
    quantizer: tuple[float, float, bool] | None,
    output: _Frame,
    /,
) -> None: ...
def load_channel(planes: Array, low: float, high: float, output: _Frame, /) -> None: ...
def mirror_border(output: _Frame, /) -> None: ...

class TreeEvaluator:
    def __init__(
        self, nodes: Array, trees: Array, values: Array, link: str, class_count: int, /
    ) -> None: ...
    def predict_proba(
        self, features: _FeatureView, mask: Array | None, fill_class: int, output: Array, /
    ) -> None: ...
    def predict(
        self,
        features: _FeatureView,
        mask: Array | None,
        fill_class: int,
        logit_threshold: float,
        codes: bytes,
        output: Array,
        /,
    ) -> None: ...

def get_thread_count() -> int: ...
def set_thread_count(count: int, /) -> None: ...
def get_instruction_sets() -> list[str]: ...
def instruction_set() -> str: ...
def use_instruction_set(name: str, /) -> None: ...
