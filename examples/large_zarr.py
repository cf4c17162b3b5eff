"""Restore an image that need not fit in memory: large_zarr.py INPUT.zarr OUTPUT.zarr"""

import sys

import dask.array as da
from distributed import Client, LocalCluster

import maxmorph as mm

if __name__ == "__main__":  # the workers import this file too
    source, destination = sys.argv[1:]
    # One thread for each core. For a real cluster, give Client its scheduler's address instead.
    cluster = LocalCluster(n_workers=1, host="127.0.0.1", dashboard_address=None)
    with cluster, Client(cluster):
        restored = mm.load("pepper")(da.from_zarr(source))  # lazy
        restored.to_zarr(destination)
