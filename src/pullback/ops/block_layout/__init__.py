"""`BlockLayout` and its schedules, which attention and the sparse operators both use."""
