"""Estimators, greedy selection and metrics: arrays in, results out."""
