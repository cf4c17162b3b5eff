# Every target but gpu-check does its own set-up, in .venv.
BIN := .venv/bin
SOURCES := pyproject.toml CMakeLists.txt cmake/bindings.cmake $(shell find csrc -type f)

.PHONY: demo test test-slow lint bench sweep quality models gallery wheel-check release-check gpu-check

demo: .venv/demo
	$(BIN)/python examples/demo.py

test: .venv/test
	$(BIN)/pytest -n auto --dist worksteal -m "not slow"

test-slow: .venv/test
	$(BIN)/pytest -n auto --dist worksteal -m slow

lint: .venv/lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
	$(BIN)/clang-format --dry-run --Werror $$(git ls-files '*.h' '*.cpp' '*.cu')

bench: .venv/bench
	$(BIN)/pytest bench --benchmark-columns=min,median,iqr,rounds --benchmark-time-unit=ms

sweep: .venv/bench
	$(BIN)/python -m bench.sweep.run

quality: .venv/bench
	$(BIN)/python -m bench.quality.maxout_paper
	$(BIN)/python -m bench.quality.pretrained
	$(BIN)/python -m bench.quality.restorer
	$(BIN)/python -m bench.quality.w_operator

PHOTOS ?= build/photos/usr/share/games/endless-sky/images/land
models: .venv/demo | $(PHOTOS)
	$(BIN)/python -m scripts.pretrained.train $(PHOTOS)

$(PHOTOS):
	mkdir -p build/photos
	cd build/photos && apt-get download endless-sky-data && dpkg-deb -x endless-sky-data_0.9.8*.deb .

gallery: .venv/demo
	$(BIN)/python scripts/make_gallery.py

wheel-check: .venv/release
	$(BIN)/python scripts/release_check.py wheel

# Needs g++, nvcc, clang++ and aarch64-linux-gnu-g++. CHECKS picks some of its parts.
CHECKS ?= asan tsan sdist git arm cibuildwheel
release-check: .venv/release .venv/test
	$(BIN)/python scripts/release_check.py $(CHECKS)

# Offline, with the nvcc, CuPy and PyTorch that $(PYTHON) already has. STAGES=quick takes two minutes.
gpu-check: PYTHON ?= python3
gpu-check:
	$(PYTHON) scripts/gpu_check.py $(STAGES) $(if $(REPORT),--report $(REPORT))

# scikit-image, ONNX Runtime and DIPlib have no release for 3.15 yet, hence .python-version.
.venv/pip: PYTHON ?= $(or $(shell command -v python$$(cat .python-version)),python3)
.venv/pip:
	$(PYTHON) -m venv .venv
	touch $@

# The install is editable, so only C++ changes need another.
.venv/maxmorph: $(SOURCES) | .venv/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/demo .venv/test .venv/lint .venv/bench: .venv/%: .venv/maxmorph
	$(BIN)/pip install --quiet --group $*
	touch $@

.venv/release: pyproject.toml | .venv/pip
	$(BIN)/pip install --quiet --group release
	touch $@
