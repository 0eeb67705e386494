"""The estimators with one Gaussian, or one Student-t, for each value: all but `blend`."""
