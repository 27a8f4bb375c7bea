PYTHON ?= python3
BIN := .venv/bin
CORE := $(wildcard cattctl/engine/slides/core/*)
SANITIZE := -fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer

# Packages are installed uncompiled, so Python must keep what it compiles on first use.
unexport PYTHONDONTWRITEBYTECODE

# uv installs the packages, since it unpacks them on every core. It does not read pip's settings, so it is given those
# that say where packages come from, and it searches the indexes as pip does.
UV_SETTINGS = UV_INDEX_STRATEGY=unsafe-best-match $(shell $(BIN)/pip config list | sed -n -e 's/\\n/ /g' \
	-e 's/^[^=]*\.index-url=/UV_INDEX_URL=/p' \
	-e 's/^[^=]*\.extra-index-url=/UV_EXTRA_INDEX_URL=/p' \
	-e 's/^[^=]*\.find-links=/UV_FIND_LINKS=/p' \
	-e 's/^[^=]*\.constraint=/UV_CONSTRAINT=/p')

# glibc keeps the memory of freed arrays for the next, and takes it in huge pages, which spares most page faults.
MALLOC := glibc.malloc.mmap_threshold=33554432:glibc.malloc.trim_threshold=268435456:glibc.malloc.hugetlb=1

.PHONY: demo test lint sanitize fuzz bench wheel

demo: .venv/installed-train
	$(BIN)/cattctl doctor
	$(BIN)/cattctl demo -o demo

# `doctor` imports the large packages, so that the test processes do not each compile them.
# tests/conftest.py groups the tests, and puts the longest files first.
test: .venv/installed-dev
	$(BIN)/cattctl doctor
	@$(UV_SETTINGS) OMP_NUM_THREADS=1 GLIBC_TUNABLES=$(MALLOC) \
		$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadgroup --no-loadscope-reorder $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The readers' tests, on a copy of the package whose C core is built with AddressSanitizer and UBSan.
# Python itself leaks at exit, so leak detection is off. The tests are first collected without the sanitizers, under
# which Python is slow to compile what they import.
READER_TESTS := -p no:schemathesis $(patsubst %,"$(CURDIR)/tests/engine/slides/%",test_readers.py test_ndpi.py)
sanitize: .venv/installed-dev
	$(BIN)/pytest --collect-only -qq $(READER_TESTS)
	rm -rf build/sanitize
	CFLAGS="$(SANITIZE) -Werror" LDFLAGS="$(SANITIZE)" $(BIN)/python setup.py -q build --build-base build/sanitize --build-lib build/sanitize/lib
	cd build/sanitize/lib && ASAN_OPTIONS=detect_leaks=0 PYTHONMALLOC=malloc CATTCTL_SANITIZED=1 \
		LD_PRELOAD="$$($(CC) -print-file-name=libasan.so) $$($(CC) -print-file-name=libstdc++.so.6)" \
		"$(CURDIR)/$(BIN)/python" -m pytest --capture=sys --import-mode=append $(READER_TESTS)

# Coverage-guided fuzzing of the C core. It needs clang with libFuzzer (Debian: clang libclang-rt-dev).
FUZZ_SECONDS ?= 600
fuzz: .venv/installed-dev
	$(BIN)/python -m tests.fuzz.seeds build/fuzz/corpus
	clang -g -O1 -fsanitize=fuzzer $(SANITIZE) -I cattctl/engine/slides/core tests/fuzz/core_fuzzer.c \
		$(filter-out %/module.c,$(filter %.c,$(CORE))) -ljpeg -o build/fuzz/core_fuzzer
	cd build/fuzz && ./core_fuzzer -max_total_time=$(FUZZ_SECONDS) -timeout=10 corpus

bench: .venv/installed-bench
	$(BIN)/python -m benchmarks.speed $(ARGS)

# A wheel with this machine's libjpeg-turbo inside, in dist/. uv builds it from a source archive, so nothing of an
# earlier build gets in.
wheel: | $(BIN)/uv
	rm -rf build/wheel
	@$(UV_SETTINGS) CATTCTL_REQUIRE_CORE=1 $(BIN)/uv build --quiet --python $(BIN)/python --out-dir build/wheel
	@$(UV_SETTINGS) $(BIN)/uv tool run --python $(BIN)/python --with patchelf \
		auditwheel repair --wheel-dir dist build/wheel/*.whl

$(BIN)/uv:
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv

.venv/installed-%: pyproject.toml setup.py $(CORE) | $(BIN)/uv
	@$(UV_SETTINGS) $(BIN)/uv pip install --python $(BIN)/python --reinstall-package cattctl --editable ".[train,openvino,$*]"
	touch $@
