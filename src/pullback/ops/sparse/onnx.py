"""The softmax and the matmuls in operators that ONNX has; see `runtime/onnx.py`. The graph holds only stored blocks."""

from torch import Tensor

from pullback.ops.block_layout.compression import places_on
from pullback.ops.block_layout.layout import BlockLayout
from pullback.ops.sparse import formulas
from pullback.ops.sparse.call import LEFT, SPARSE, Softmax
from pullback.ops.sparse.formulas import Blocks, in_float32


def _blocks_of(layout: BlockLayout, like: Tensor) -> Blocks:
    (heads, rows, columns), block = layout.shape, layout.block_size
    return Blocks(heads, rows // block, columns // block, block, *places_on(layout._handle, like.device))


def softmax(call: Softmax, layout: BlockLayout) -> Tensor:
    return formulas.softmax(call, _blocks_of(layout, call.x)).to(call.x.dtype)


def matmul(first: Tensor, second: Tensor, layout: BlockLayout, result_index: int) -> Tensor:
    """The two operands of a `Matmul`, in the order of its fields."""
    heads, rows, columns, block, head, row, column = _blocks_of(layout, first)

    def gathered(dense: Tensor, count: int, place: Tensor) -> Tensor:
        by_blocks = dense.reshape(dense.shape[0], heads * count, block, dense.shape[3])
        return in_float32(by_blocks.index_select(1, head * count + place))

    if result_index == SPARSE:
        return (gathered(first, rows, row) @ gathered(second, columns, column).transpose(2, 3)).to(first.dtype)
    if result_index == LEFT:
        partials, count, place = in_float32(first) @ gathered(second, columns, column), rows, row
    else:
        partials, count, place = in_float32(first).transpose(2, 3) @ gathered(second, rows, row), columns, column
    batch, width = partials.shape[0], partials.shape[3]
    index = (head * count + place)[:, None, None].expand_as(partials)
    sums = partials.new_zeros((batch, heads * count, block, width)).scatter_add(1, index, partials)
    return sums.reshape(batch, heads, count * block, width).to(first.dtype)
