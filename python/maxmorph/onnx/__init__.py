"""Export of filter networks as standard ONNX models."""

from maxmorph.onnx._export import DTYPES, from_net

__all__ = ["DTYPES", "from_net"]
