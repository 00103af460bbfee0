import torch

from meta_launches._layouts import layout_of
from pullback.ops.block_layout.structure import structure_of
from pullback.ops.sparse.call import Product, Softmax


def sparse(block, width=64, length=8192, dtype=torch.bfloat16, with_terms=False):
    """Softmax and its backward, and the three products."""
    from pullback.ops.sparse.triton import backend as kernels

    def empty(*shape, dtype=dtype):
        return torch.empty(shape, dtype=dtype, device="meta")

    layout = layout_of(length, block)
    x, dense, held = empty(2, layout.count, block, block), empty(2, 4, length, width), structure_of(layout._handle)
    terms = [empty(1, 4, length, length)], [x], [empty(2, 1, 1, length, dtype=torch.bool)]
    kernels.softmax(Softmax(x, *(terms if with_terms else [()] * 3), 1.0, with_terms), x, held)
    kernels.softmax_backward(x, x, x, 1.0, with_terms, held)
    for made in range(3):
        kernels.multiply(Product(x, dense, dense.mT.contiguous().mT if with_terms else dense, made), held)
