"""Tools for AnnData, following scverse's conventions. They never modify `X` or the layers."""

from conclave_gpu.api.tl import conclave, flowsom, phenograph

__all__ = ["conclave", "flowsom", "phenograph"]
