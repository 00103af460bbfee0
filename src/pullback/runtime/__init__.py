"""What all kernel families share. Private."""
