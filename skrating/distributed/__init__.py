"""Fit, predict and recommend on Dask DataFrames. This needs the extra `dask`.

Everything runs on Dask's current scheduler, which is a cluster once a `Client` has been made.
"""

try:
    from skrating.distributed._fitting import fit
    from skrating.distributed._serving import predict, recommend
except ImportError as error:
    error.add_note('skrating.distributed needs Dask: pip install "dask[dataframe,distributed]"')
    raise

__all__ = ["fit", "predict", "recommend"]
