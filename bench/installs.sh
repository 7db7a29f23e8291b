#!/usr/bin/env bash
# Installs the last commit from a wheel, an sdist and a git URL, each into a clean environment beside Hugging Face's
# `kernels`, and trains the demo there. Arguments go to `bipcl train`, as in: bench/installs.sh --max-steps 100
set -euo pipefail
checkout=$(git -C "$(dirname "$0")" rev-parse --show-toplevel)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

git clone --quiet "$checkout" clone
python3 -m venv builder
builder/bin/pip install --quiet build
builder/bin/python -m build --outdir dist clone > /dev/null

for source in "file://$scratch/$(ls dist/*.whl)" "file://$scratch/$(ls dist/*.tar.gz)" "git+file://localhost$checkout"; do
    python3 -m venv --clear environment
    environment/bin/pip install --quiet --no-compile torch==2.13.0
    environment/bin/pip install --quiet --no-compile kernels "bipcl[demo] @ $source"
    environment/bin/python -c "import kernels, bipcl_kernels; assert kernels.get_kernel"
    ls environment/lib/*/site-packages/{bipcl,bipcl_kernels}/py.typed > /dev/null
    echo "== $source"
    environment/bin/bipcl train demo --out run --overwrite "$@" 2> /dev/null | grep "test  bipcl"
done
