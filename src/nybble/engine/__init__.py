"""Runs many requests on one model at once.

`scheduler`, `cache`, `pool` and `speculation` decide in plain integers; `runner` turns their decisions into tensors.
"""
