"""Times the Triton ops under each tiling on a GPU, to choose the table in `bipcl_kernels.tiles.choose_tiling`."""

import itertools
from unittest import mock

import torch
import triton

from bipcl.bench.cases import OURS, make_case
from bipcl.bench.ops import make_call
from bipcl_kernels import tiles

SIZES = {"intent_fusion": {"n": 16_384, "d": 64, "k": 512}, "info_nce": {"n": 16_384, "d": 64}}


def main() -> None:
    for op, size in SIZES.items():
        call = make_call(make_case(op, size, torch.device("cuda"), torch.bfloat16), OURS, backward=True)
        for (owned, warps), streamed, stages in itertools.product([(64, 4), (128, 8)], [64, 128], [2, 3]):
            tiling = tiles.Tiling(owned, streamed, warps, stages)
            with mock.patch.object(tiles, "choose_tiling", return_value=tiling):
                try:
                    print(op, tiling, f"{triton.testing.do_bench(call):.4f} ms", flush=True)
                except triton.OutOfResources as error:
                    print(op, tiling, error)


if __name__ == "__main__":
    main()
