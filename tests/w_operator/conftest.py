import pytest

import maxmorph as mm
from maxmorph import features as f
from tests.support.labelled_images import make_page, make_training_set


@pytest.fixture(scope="session")
def stacked_operator():
    features = [f.Raw(3, of=f.Detail(4, reach=9)), f.Hessian(2)]
    operator = mm.WOperator(features=features, levels=2, trees=12)
    return operator.fit(*make_training_set(make_page, 2), rng=0)
