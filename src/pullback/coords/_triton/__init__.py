"""The copy kernel, and the index maps that it and the convolution kernels run."""
