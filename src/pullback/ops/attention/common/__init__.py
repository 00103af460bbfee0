"""What the `triton` and `sm90` backends share. Gluon kernels can call the element-wise functions here."""
