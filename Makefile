PYTHON ?= python3
ASSET ?= tyler_step_3
SOAK ?= soak or exhaustive
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: run race ui test test-fast soak lint bench gpu-check gpu-model tune manifest pins install

run: $(INSTALLED)
	$(BIN)/speedrun run $(ASSET) --sample
	@printf '\nNext: make race, to see what each step of the speedrun gains.\n'

race: $(INSTALLED)
	$(BIN)/speedrun race

ui: $(INSTALLED)
	$(BIN)/speedrun ui

test: $(INSTALLED)
	$(BIN)/pytest -n 2 --dist loadgroup

test-fast: $(INSTALLED)
	$(BIN)/pytest -n 2 --dist loadgroup --no-processes

soak: $(INSTALLED)
	$(BIN)/pytest -n 2 --dist loadgroup -m "$(SOAK)"

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(INSTALLED)
	$(BIN)/python -m benchmarks

# Installs nothing, so that it runs on a rented machine that has only torch, numpy and safetensors.
gpu-check:
	$(firstword $(wildcard $(BIN)/python) $(PYTHON)) -m training_code.gpu_check

# With a CUDA build of torch (5.5 GB) in an environment of its own. It needs Linux and g++, and no GPU.
gpu-model: .venv-cuda/.installed
	.venv-cuda/bin/python -m benchmarks.gpu_model

.venv-cuda/.installed:
	$(PYTHON) -m venv .venv-cuda
	.venv-cuda/bin/python -m pip install --quiet torch==2.14.1 numpy safetensors
	touch $@

tune: $(INSTALLED)
	cd tuning && ../$(BIN)/speedrun run 'key:tune_*'

manifest: $(INSTALLED)
	$(BIN)/python -m training_code.verify.golden $(NEW_MATHS:%=--new-maths %)

# For Python 3.12 on Linux, where torch brings CUDA's libraries. An extra takes numpy and
# safetensors from the image below it.
pins: $(INSTALLED)
	$(BIN)/python -m pip install --quiet uv==0.9.18
	for layer in supervising training preparing ray transformers flash-attention-3; do \
	  $(BIN)/uv pip compile --quiet --group $$layer --constraints constraints.txt \
	    --python-version 3.12 --python-platform x86_64-manylinux_2_28 --no-header --no-annotate \
	    $$(test $$layer = transformers && echo --no-emit-package=numpy --no-emit-package=safetensors) \
	    --output-file modal_resources/cloud/pins/$$layer.txt || exit; \
	done

install: $(INSTALLED)

# Refuses a Python that constraints.txt has no wheels for, or else prints its path outside any
# virtual environment. Old Pythons must be able to run it.
define check_python
import os, platform, sys, sysconfig

def numbers(version):
    return tuple(int(part) for part in version.split(".")[:2])

def refuse(needed, found, remedy):
    sys.exit("speedrun's dependencies need {}, and this is {}.\n{}".format(needed, found, remedy))

system, machine = platform.system(), platform.machine()
elsewhere = "Use a 64-bit machine, VM or container with Debian 12 or Ubuntu 24.04"
if system == "Darwin":
    if machine != "arm64":
        remedy = ". On Apple silicon, leave Rosetta and name an arm64 Python: make PYTHON=PATH"
        refuse("Apple silicon on a Mac", "a Python for Intel", elsewhere + remedy)
    macos = platform.mac_ver()[0]
    if numbers(macos) < (14,):
        refuse("macOS 14 or newer", "macOS " + macos, "Update macOS")
elif system == "Linux":
    if machine not in ("x86_64", "aarch64") or sys.maxsize < 2**32:
        found = "a {}-bit Python on {}".format(sys.maxsize.bit_length() + 1, machine)
        refuse("a 64-bit Python on x86_64 or aarch64", found, elsewhere)
    try:
        libc = os.confstr("CS_GNU_LIBC_VERSION")
    except (OSError, ValueError):
        libc = None
    if not libc or numbers(libc.split()[1]) < (2, 28):
        refuse("glibc 2.28 or newer", libc or "another C library", elsewhere)
else:
    refuse("Linux or macOS", system, elsewhere + ". On Windows, WSL is one")

version = tuple(sys.version_info[:3])
another = "Install Python 3.13 if you lack it, then run: make PYTHON=python3.13"
if not (3, 11) <= version < (3, 15) or version == (3, 14, 1):
    refuse("Python 3.11 to 3.14, except 3.14.1", "{}.{}.{}".format(*version), another)
if platform.python_implementation() != "CPython" or sysconfig.get_config_var("Py_GIL_DISABLED"):
    refuse("CPython with the GIL", "another build", another)
print(sys._base_executable)
endef

# A .venv stays if it can install, unless it was never finished and PYTHON names another Python.
$(INSTALLED): export CHECK = $(check_python)
$(INSTALLED): pyproject.toml constraints.txt
	@{ own=$$($(BIN)/python -c "$$CHECK") && $(BIN)/python -m pip --version && \
	  { test -f $@ || test "$(origin PYTHON)" = file || test "$$own" -ef "$$($(PYTHON) -c "$$CHECK")"; }; \
	} >/dev/null 2>&1 || \
	{ python=$$($(PYTHON) -c "$$CHECK") && rm -rf .venv && "$$python" -m venv .venv; }
	@echo "Installing into .venv. The first time, this takes a few minutes."
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[transformers,ray,dev]'
	$(BIN)/python -m speedrun_assets.instance
	touch $@
