"""The script that a user of OpenCV or ONNX Runtime would write in place of `maxmorph`.

Usage: cli_script.py MODEL.onnx|FOOTPRINT.npy INPUTS OUTPUTS THREADS
"""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cv2
import numpy as np

filter_path, inputs, outputs = map(Path, sys.argv[1:4])
thread_count = int(sys.argv[4])
cv2.setNumThreads(thread_count)
if filter_path.suffix == ".npy":
    kernel = np.load(filter_path)

    def filter_image(image: np.ndarray) -> np.ndarray:
        return cv2.morphologyEx(image, cv2.MORPH_CLOSE, kernel)
else:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(filter_path, options, ["CPUExecutionProvider"])

    def filter_image(image: np.ndarray) -> np.ndarray:
        return session.run(None, {"x": image[None, None]})[0][0, 0]


def process_file(path: Path) -> None:
    cv2.imwrite(outputs / path.name, filter_image(cv2.imread(path, cv2.IMREAD_UNCHANGED)))


with ThreadPoolExecutor(thread_count) as executor:
    list(executor.map(process_file, inputs.iterdir()))
