import functools

import pullback


@functools.cache
def layout_of(length, block):
    return pullback.BlockLayout.bigbird(length, block, num_global=1, num_random=1, heads=4)
