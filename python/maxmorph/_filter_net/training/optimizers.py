"""Adagrad on matrices: one for each layer, with a row for each unit.

The matrices of all layers are concatenated in one vector, so each elementwise operation is one
launch on a GPU. State is updated in place, so that a step can be captured as a CUDA graph.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from maxmorph._arrays.namespace import to_host
from maxmorph._backend.device import RIDGE, Device
from maxmorph._utils.typing import Array

# (layers, rows, columns) of a group of equal matrices.
type GroupShape = tuple[int, int, int]

# The time of the inverse square root is cubic in this.
MAX_FULL_COLUMNS = 2048

MOMENTUM = 0.95
# The factor on the sum of past gradients at each step; they go stale as the argmax changes.
DECAY = 0.995
# Two guards against early divergence: a learning-rate warm-up, and a limit on the norm of the
# whitened gradient as a multiple of its running mean.
WARM_UP_STEPS = 200
CLIP_RATIO = 3.0


class Optimizer(Protocol):
    default_learning_rate: float
    reinitializes_dead_units: bool

    def __init__(self, device: Device, shapes: Sequence[GroupShape], keeps_row_sums: bool) -> None:
        """With `keeps_row_sums`, each row of a direction sums to 0."""

    def get_state(self) -> dict[str, list[Array]]:
        """Return views of the state, one for each group. The keys are file format."""

    def compute_schedule(self, steps: Array, planned_steps: float) -> Array:
        """Return the factor on the learning rate at each of `steps`."""

    def prepare_step(self, step: int) -> None:
        """Do any work before `step` that needs the host, and so cannot be in a CUDA graph."""

    def is_refresh_step(self, step: int) -> bool:
        """Return whether `step` recomputes the preconditioner. Call it in increasing order."""

    def compute_direction(self, gradient: Array, is_refresh: bool) -> Array:
        """Return the vector to subtract from the parameters at a learning rate of 1."""


def _split_groups(vector: Array, shapes: Sequence[GroupShape]) -> list[Array]:
    bounds = itertools.pairwise([0, *itertools.accumulate(map(math.prod, shapes))])
    return [vector[a:b].reshape(shape) for (a, b), shape in zip(bounds, shapes, strict=True)]


def _allocate_groups(
    xp: Any, shapes: Sequence[GroupShape], dtype: type = np.float32
) -> tuple[Array, list[Array]]:
    """Return a zero vector and its views."""
    vector = xp.zeros(sum(map(math.prod, shapes)), dtype)
    return vector, _split_groups(vector, shapes)


class DiagonalAdagrad:
    """The paper's optimizer: the step of each parameter shrinks with its own past gradients."""

    default_learning_rate = 0.006
    reinitializes_dead_units = False

    def __init__(self, device: Device, shapes: Sequence[GroupShape], keeps_row_sums: bool) -> None:
        def scale_gradient(squares: Array, gradient: Array) -> Any:
            squares += gradient * gradient
            return gradient / device.xp.sqrt(squares)

        self._scale_gradient = device.fuse(scale_gradient)
        self._shapes, self._keeps_row_sums = shapes, keeps_row_sums
        self._squares: Array = device.xp.full(sum(map(math.prod, shapes)), 1e-30, np.float32)

    def get_state(self) -> dict[str, list[Array]]:
        return {"squares": _split_groups(self._squares, self._shapes)}

    def compute_schedule(self, steps: Array, planned_steps: float) -> Array:
        return np.ones(len(steps))

    def prepare_step(self, step: int) -> None:
        pass

    def is_refresh_step(self, step: int) -> bool:
        return False

    def compute_direction(self, gradient: Array, is_refresh: bool) -> Array:
        return self._project(self._scale_gradient(self._squares, self._project(gradient)))

    def _project(self, vector: Array) -> Array:
        if self._keeps_row_sums:
            for matrices in _split_groups(vector, self._shapes):
                matrices -= matrices.mean(axis=2, keepdims=True)
        return vector


def _accumulate_products(products: Array, latest: Array) -> None:
    products *= DECAY
    products += latest


def _update_velocity(velocity: Array, whitened: Array, scale: Array) -> None:
    velocity *= MOMENTUM
    velocity += whitened * scale


def _check_column_count(shapes: Sequence[GroupShape]) -> None:
    if (column_count := max(shape[2] for shape in shapes)) > MAX_FULL_COLUMNS:
        raise ValueError(
            f"optimizer must be 'diagonal' for units of more than {MAX_FULL_COLUMNS} weights, "
            f"and these have {column_count}"
        )


def _compute_linear_schedule(steps: Array, planned_steps: float) -> Array:
    warm_up = np.minimum((steps + 1) / WARM_UP_STEPS, 1)
    factors: Array = warm_up * np.maximum(1 - steps / planned_steps, 0)
    return factors


def _center_matrices(matrices: Array) -> Array:
    """Return P M P, where P projects on the vectors that sum to 0."""
    centered: Array = matrices - matrices.mean(axis=1, keepdims=True)
    centered -= centered.mean(axis=2, keepdims=True)
    return centered


class FullAdagrad:
    """Whitens the gradient across taps, with one matrix for all units of a layer.

    Neighbouring pixels are highly correlated, and no diagonal preconditioner corrects that.
    """

    default_learning_rate = 0.03
    reinitializes_dead_units = True

    def __init__(self, device: Device, shapes: Sequence[GroupShape], keeps_row_sums: bool) -> None:
        _check_column_count(shapes)
        xp = device.xp
        self._device, self._shapes, self._keeps_row_sums = device, shapes, keeps_row_sums
        square_shapes = [(count, columns, columns) for count, _, columns in shapes]
        self._scalar_shapes = [(count, 1, 1) for count, _, _ in shapes]
        self._products, self._product_groups = _allocate_groups(xp, square_shapes, np.float64)
        self._latest, self._latest_groups = _allocate_groups(xp, square_shapes, np.float64)
        self._whiteners = _allocate_groups(xp, square_shapes)[1]
        self._whitened, self._whitened_groups = _allocate_groups(xp, shapes)
        self._velocity = _allocate_groups(xp, shapes)[0]
        self._squared_norms, self._squared_norm_groups = _allocate_groups(xp, self._scalar_shapes)
        matrix_shapes = [shape[1:] for shape in shapes for _ in range(shape[0])]
        sizes = [math.prod(shape) for shape in matrix_shapes]
        self._matrix_indices = xp.asarray(np.repeat(np.arange(len(sizes)), sizes))
        # The first gradient, whitened by itself, has at most this norm.
        first_norms = [(rows * min(rows, columns)) ** 0.5 for rows, columns in matrix_shapes]
        self._norm_limits = xp.asarray((CLIP_RATIO * np.array(first_norms)).astype(np.float32))
        self._next_refresh = 0
        # The groups with one column count, and the row count of each of their matrices.
        self._refresh_batches = []
        for column_count in dict.fromkeys(shape[2] for shape in shapes):
            indices = [index for index, shape in enumerate(shapes) if shape[2] == column_count]
            row_counts = [rows for rows, columns in matrix_shapes if columns == column_count]
            self._refresh_batches.append((indices, xp.asarray(np.reshape(row_counts, (-1, 1, 1)))))

        def clip_norm(limit: Array, squared_norm: Array) -> Any:
            """Update `limit`, and return the factor that brings the norm within it."""
            norm = xp.sqrt(squared_norm) + 1e-3
            allowed = xp.minimum(norm, limit)
            limit += 0.05 * (CLIP_RATIO * allowed - limit)
            return allowed / norm

        self._clip_norm = device.fuse(clip_norm)
        self._accumulate_products = device.fuse(_accumulate_products)
        self._update_velocity = device.fuse(_update_velocity)

    def get_state(self) -> dict[str, list[Array]]:
        return {
            "products": self._product_groups,
            "whitener": self._whiteners,
            "velocity": _split_groups(self._velocity, self._shapes),
            "limit": _split_groups(self._norm_limits, self._scalar_shapes),
        }

    def compute_schedule(self, steps: Array, planned_steps: float) -> Array:
        return (1 - MOMENTUM) * _compute_linear_schedule(steps, planned_steps)

    def prepare_step(self, step: int) -> None:
        pass

    def is_refresh_step(self, step: int) -> bool:
        # The sum of products changes ever more slowly, so the interval grows.
        while (last := self._next_refresh) < step:
            self._next_refresh += max(min(1 + last // 5, 10), min(last // 50, 100))
        return step == self._next_refresh

    def compute_direction(self, gradient: Array, is_refresh: bool) -> Array:
        device, shapes = self._device, self._shapes
        precise = _split_groups(gradient.astype(np.float64), shapes)
        for matrices, latest in zip(precise, self._latest_groups, strict=True):
            device.matmul(matrices.swapaxes(1, 2), matrices, out=latest)
        self._accumulate_products(self._products, self._latest)
        if is_refresh:
            self._refresh_whiteners()

        operands = _split_groups(gradient, shapes), self._whiteners, self._whitened_groups
        for matrices, whitener, whitened in zip(*operands, strict=True):
            device.matmul(matrices, whitener, out=whitened)
        squares = _split_groups(self._whitened * self._whitened, shapes)
        for matrices, squared_norms in zip(squares, self._squared_norm_groups, strict=True):
            matrices.sum(axis=(1, 2), keepdims=True, out=squared_norms)
        scales = self._clip_norm(self._norm_limits, self._squared_norms)
        self._update_velocity(self._velocity, self._whitened, scales.take(self._matrix_indices))
        return self._velocity

    def _refresh_whiteners(self) -> None:
        xp = self._device.xp
        # On a GPU each inverse root takes about 100 launches, whatever the number of matrices.
        for indices, row_counts in self._refresh_batches:
            # In pairs: for over eight arrays CuPy uploads a table, which a graph cannot capture.
            groups = [self._product_groups[index] for index in indices]
            products = functools.reduce(lambda a, b: xp.concatenate([a, b]), groups)
            whiteners = self._device.map_matrices(self._compute_whiteners, products, row_counts)
            for index in indices:
                count = self._shapes[index][0]
                self._whiteners[index][...], whiteners = whiteners[:count], whiteners[count:]

    def _compute_whiteners(self, products: Array, row_counts: Array) -> Array:
        """The row-sum constraint is folded into the whitener, so it costs nothing in a step."""
        xp = self._device.xp
        identity = xp.eye(products.shape[-1])
        if self._keeps_row_sums:
            products = _center_matrices(products)
        traces = (products * identity).sum(axis=(1, 2), keepdims=True) + 1e-40
        roots = self._device.compute_inverse_root(products / traces + RIDGE * identity)
        if self._keeps_row_sums:
            roots = _center_matrices(roots)
        whiteners: Array = roots * xp.sqrt(row_counts / traces)
        return whiteners


class EigenbasisAdagrad:
    """Diagonal Adagrad in the eigenbasis of the matrix by which `FullAdagrad` whitens.

    Each unit gets its own step sizes, which suits deep nets, whose hidden channels differ widely in
    their effect. This is the one-sided form of Vyas et al., "SOAP: Improving and Stabilizing
    Shampoo using Adam". All state is in the current basis, where float32 resolves the smallest
    eigenvalues too.
    """

    default_learning_rate = 0.06
    reinitializes_dead_units = True
    _MOMENTUM = 0.9
    _ROTATION_INTERVAL, _EARLY_ROTATION_STEPS = 100, (4, 20)

    def __init__(self, device: Device, shapes: Sequence[GroupShape], keeps_row_sums: bool) -> None:
        _check_column_count(shapes)
        xp, self._device, self._shapes = device.xp, device, shapes
        square_shapes = [(count, columns, columns) for count, _, columns in shapes]
        self._products, self._product_groups = _allocate_groups(xp, square_shapes)
        self._latest, self._latest_groups = _allocate_groups(xp, square_shapes)
        self._rotated, self._rotated_groups = _allocate_groups(xp, shapes)
        self._direction, self._direction_groups = _allocate_groups(xp, shapes)
        self._squares, self._velocity = (_allocate_groups(xp, shapes)[0] for _ in range(2))
        self._bases = _allocate_groups(xp, square_shapes)[1]
        for bases in self._bases:  # rotations keep the basis vectors' sums at 0
            bases[...] = xp.eye(bases.shape[-1]) - keeps_row_sums / bases.shape[-1]

        def scale_velocity(velocity: Array, squares: Array, gradient: Array) -> Any:
            velocity *= self._MOMENTUM
            velocity += gradient
            squares *= DECAY
            squares += gradient * gradient
            return velocity / xp.sqrt(squares + 1e-30)

        self._scale_velocity = device.fuse(scale_velocity)
        self._accumulate_products = device.fuse(_accumulate_products)

    def get_state(self) -> dict[str, list[Array]]:
        return {
            "products": self._product_groups,
            "basis": self._bases,
            "velocity": _split_groups(self._velocity, self._shapes),
            "squares": _split_groups(self._squares, self._shapes),
        }

    def compute_schedule(self, steps: Array, planned_steps: float) -> Array:
        return (1 - self._MOMENTUM) * _compute_linear_schedule(steps, planned_steps)

    def prepare_step(self, step: int) -> None:
        """Rotate the state into the eigenbasis, if that is due."""
        if step % self._ROTATION_INTERVAL and step not in self._EARLY_ROTATION_STEPS:
            return
        for arrays in zip(*self.get_state().values(), strict=True):
            products, bases, velocity, squares = (to_host(x).astype(np.float64) for x in arrays)
            if not (products.any() and np.isfinite(products).all()):
                continue  # the loss check reports divergence
            values, rotations = np.linalg.eigh(products)
            values = np.maximum(values, RIDGE * values.sum(axis=1, keepdims=True))[:, None]
            # Only the sum of `squares` over the units is known in the new basis: the eigenvalue.
            squares = squares @ rotations**2 + 1e-30
            squares *= values / squares.sum(axis=1, keepdims=True)
            rotated = values * np.eye(values.shape[-1]), bases @ rotations, velocity @ rotations
            for array, result in zip(arrays, (*rotated, squares), strict=True):
                array[...] = self._device.xp.asarray(result.astype(np.float32))

    def is_refresh_step(self, step: int) -> bool:
        return False

    def compute_direction(self, gradient: Array, is_refresh: bool) -> Array:
        matmul, shapes = self._device.matmul, self._shapes
        operands = _split_groups(gradient, shapes), self._bases, self._rotated_groups
        for matrices, bases, rotated, latest in zip(*operands, self._latest_groups, strict=True):
            matmul(matrices, bases, out=rotated)
            matmul(rotated.swapaxes(1, 2), rotated, out=latest)
        self._accumulate_products(self._products, self._latest)
        scaled = self._scale_velocity(self._velocity, self._squares, self._rotated)
        operands = _split_groups(scaled, shapes), self._bases, self._direction_groups
        for matrices, bases, direction in zip(*operands, strict=True):
            matmul(matrices, bases.swapaxes(1, 2), out=direction)
        return self._direction


OPTIMIZERS: dict[str, type[Optimizer]] = {
    "full": FullAdagrad,
    "diagonal": DiagonalAdagrad,
    "eigenbasis": EigenbasisAdagrad,
}
