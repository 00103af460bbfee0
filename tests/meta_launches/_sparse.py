import torch

from meta_launches._layouts import layout_of
from pullback.ops.block_layout.structure import structure_of
from pullback.ops.sparse.call import Matmul, Softmax
from pullback.ops.sparse.dispatch import run


def sparse(block, width=64, length=8192, dtype=torch.bfloat16, with_terms=False, transposed=False):
    """Softmax and its backward, and the three GEMMs."""

    def empty(*shape, dtype=dtype):
        return torch.empty(shape, dtype=dtype, device="meta")

    layout = layout_of(length, block)
    x, dense, held = empty(2, layout.count, block, block), empty(2, 4, length, width), structure_of(layout._handle)
    dense = dense.mT.contiguous().mT if transposed else dense
    terms = [empty(1, 4, length, length)], [x], [empty(2, 1, 1, length, dtype=torch.bool)]
    run("softmax", x, Softmax(x, *(terms if with_terms else [()] * 3), 1.0, with_terms), x, held)
    run("softmax_backward", x, x, x, x, 1.0, with_terms, held)
    for result_index in range(3):
        run("matmul", x, Matmul(x, dense, dense.mT.contiguous().mT if with_terms else dense, result_index), held)
