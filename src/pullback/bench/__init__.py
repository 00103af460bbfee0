"""`pullback bench` and the offline tuner. Private: use the command line."""
