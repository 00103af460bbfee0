"""The kernel families. Private: use the names that `pullback` exports."""
