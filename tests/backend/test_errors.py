"""Argument errors identify the parameter and the list index in fields."""

import pickle

import numpy as np
import pytest

import maxmorph as mm
from maxmorph._utils.errors import Argument, ArgumentError, ArgumentTypeError
from maxmorph._utils.validation import check_int


def test_validation_passes_on_the_parameter_and_index():
    with pytest.raises(ArgumentTypeError, match=r"^sizes\[2\] must be an integer") as caught:
        check_int(Argument("sizes", 2), 1.5)
    assert (caught.value.parameter, caught.value.index) == ("sizes", 2)
    with pytest.raises(ArgumentError) as caught:
        mm.set_num_threads(0)
    assert (caught.value.parameter, caught.value.index) == ("threads", None)


def test_fields_survive_pickling_and_can_be_reformatted():
    images = [np.zeros((2, 2), bool), np.zeros((2, 2), bool)]
    with pytest.raises(ArgumentError) as caught:
        mm.metrics.f1(images, [images[0], np.zeros((2, 5), bool)])
    error = pickle.loads(pickle.dumps(caught.value))
    assert (str(error), error.parameter, error.index) == (str(caught.value), "target", 1)
    message = error.format_message(lambda x: f"{x.parameter}/{x.item_index}.png")
    assert message == "target/1.png must have the size of result/1.png (2, 2), not (2, 5)"
