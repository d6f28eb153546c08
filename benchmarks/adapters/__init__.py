"""Whole training steps through convgrad.torch, and volumes through convgrad.dask."""
