import pytest

import maxmorph as mm


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def save_mean_filter():
    def save_net(path, window):
        net = mm.FilterNet(["convex"], window=window, units=1, bias=False)
        net.layers[0].weights[...] = 1 / window**2
        net.save(path)

    return save_net
