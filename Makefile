VERSION := $(shell cat .python-version)
PYTHON ?= python$(VERSION)
BIN := .venv/bin
INSTALLED := .venv/installed
PEERS := .venv/peers-installed
ENGLISH := .venv/english-installed
COMPILER := .venv/cuda/installed
ESLINT := node_modules/.package-lock.json
# tests/conftest.py orders the files. xdist would put those with a few long tests last.
PYTEST := $(BIN)/pytest --numprocesses=2 --dist=loadfile --no-loadscope-reorder --durations=25
GPU_EXTRAS ?= cuda,peers
GATED_TESTS := test-peers test-accelerators test-installs

.PHONY: install english quickstart test test-slow test-all $(GATED_TESTS) gpu-check lint lock

install: $(INSTALLED)

$(INSTALLED): setup.py requirements.lock
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --constraint requirements.lock \
		--editable '.[browser,dev,studio,victr]'
	touch $@

english: $(ENGLISH)

# spaCy's English model is not on PyPI. conda-forge's copy is pure Python, so it runs from .venv.
$(ENGLISH): | $(INSTALLED)
ifeq ($(shell command -v micromamba),)
	$(BIN)/python -m spacy download en_core_web_sm
else
	micromamba create --quiet --yes --no-deps --prefix $(CURDIR)/.venv/conda \
		--override-channels --channel conda-forge spacy-model-en_core_web_sm=3.8
	find .venv/conda -type d -name 'en_core_web_sm*' -prune \
		-exec cp -R {} .venv/lib/python3*/site-packages ';'
	rm -rf .venv/conda
endif
	touch $@

quickstart: install
	JAX_PLATFORMS=cpu $(BIN)/python -m ufc_jax.main --config=configs/quickstart.py

test: install english
	$(PYTEST) -m 'not (slow or peers or accelerators or installs)'

test-slow: install english
	$(PYTEST) -m 'slow and not (peers or accelerators or installs)'

test-all: test test-slow $(GATED_TESTS)

# .ci/run skips one of these while its inputs have the hash with which it last passed.
$(GATED_TESTS): test-%: english
	hash=$$(.ci/hash-inputs $*) && $(PYTEST) -m $* && echo "$$hash" > .ci/passed/$*

test-peers test-installs: $(PEERS)
test-accelerators: $(COMPILER)

$(PEERS): $(INSTALLED)
	$(BIN)/uv pip install --quiet --python $(BIN)/python --constraint requirements.lock \
		--editable '.[notebook,peers]'
	touch $@

# XLA's GPU compiler, for the tests that ask for it alone. cuDNN comes with the peers.
$(COMPILER): $(PEERS)
	version=$$($(BIN)/python -c 'import jaxlib; print(jaxlib.__version__)') && \
	$(BIN)/uv pip install --quiet --python $(BIN)/python --no-deps --target $(@D) \
		jax-cuda13-pjrt==$$version jax-cuda13-plugin==$$version nvidia-cuda-nvcc nvidia-nvvm
	touch $@

gpu-check:
	test -x .venv-gpu/bin/python || $(PYTHON) -m venv .venv-gpu
	.venv-gpu/bin/python -m pip install --quiet uv
	.venv-gpu/bin/uv pip install --quiet --python .venv-gpu/bin/python \
		--constraint requirements.lock --editable '.[$(GPU_EXTRAS)]'
	.venv-gpu/bin/python benchmarks/gpu_check.py

$(ESLINT): package.json package-lock.json
	npm ci --no-audit --no-fund

lint: install $(ESLINT)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/shellcheck --external-sources launch/*.sh .ci/run .ci/hash-inputs
	node_modules/.bin/eslint ufc_jax/studio/page

lock:
	$(BIN)/uv pip compile --quiet --upgrade setup.py --extra browser --extra dev --extra notebook \
		--extra peers --extra studio --extra victr \
		--universal --python-version $(VERSION) --no-annotate --custom-compile-command 'make lock' \
		--output-file requirements.lock
