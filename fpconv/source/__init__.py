"""What files mean together: a source, its folder, its config and its scales."""
