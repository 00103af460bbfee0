"""What the `triton` and `sm90` backends share."""
