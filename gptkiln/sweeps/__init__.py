"""Running a grid of settings, comparing the runs, and drawing them."""
