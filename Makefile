# Each target installs the Debian packages that it lacks. docs/testing.md describes them.

# Where the benchmark's large inputs and their profiles are kept.
INPUTS ?= target/inputs
# Arguments of the whole-run benchmark, such as "hot check --on python".
BENCH ?=

SCRIPTS := .ci/run corpus/demo/run corpus/install-packages corpus/make-inputs
INSTALL := corpus/install-packages

.PHONY: build demo test inputs bench

build:
	$(INSTALL) gcc libc6-dev
	cargo build --release --locked

demo: build
	$(INSTALL) binutils liblua5.4-dev
	corpus/demo/run target/release/relace target/demo

test:
	$(INSTALL) binutils clang-22 elfutils g++ gcc libc++-22-dev libc++abi-22-dev libc6-dev \
	    lld-22 llvm-22 mold patchelf shellcheck
	cargo fmt --version >/dev/null 2>&1 || rustup component add rustfmt
	cargo clippy --version >/dev/null 2>&1 || rustup component add clippy
	cargo fmt --all --check
	cargo clippy --workspace --all-targets --locked -- -D warnings
	shellcheck $(SCRIPTS)
	cargo test --workspace --locked --no-fail-fast

inputs:
	$(INSTALL) bolt-22 clang-22 g++ gcc libbolt-22-dev libedit-dev libexpat1-dev libffi-dev \
	    libpolly-22-dev libpython3.11-dev libpython3.11-testsuite libxml2-dev libz3-dev \
	    libzstd-dev lld-22 llvm-22-dev time zlib1g-dev
	corpus/make-inputs "$(INPUTS)"

# With BENCH set, only those whole runs happen.
bench: inputs
	$(if $(BENCH),,cargo bench --workspace --locked --bench references)
	cargo bench --locked --bench whole_runs -- --inputs "$(INPUTS)" $(BENCH)
