"""The Python interface: the estimators, and the implementation of `jobs`, `tl`, `pl` and `stability`."""
