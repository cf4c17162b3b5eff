"""A uint8 image restored from Zarr to Zarr on a LocalCluster, beside the same net in memory.

MAXMORPH_ZARR_SIDE sets the image's side. The default, 40,000, takes 2 GB of temporary files.
"""

import os
import statistics
import tempfile
import time
import timeit
from pathlib import Path

import dask.array as da
import numpy as np
import psutil
import zarr
from distributed import Client, LocalCluster

import maxmorph as mm
from bench.support import resident_memory

SIDE = int(os.environ.get("MAXMORPH_ZARR_SIDE", 40_000))
CHUNK_SIDE = 4096
# The side of the part that is also restored in memory.
CROP_SIDE = min(8192, SIDE)


def write_corrupted_store(path, photo):
    tile = np.pad(photo, [(0, CHUNK_SIDE - n) for n in photo.shape], "symmetric")

    def corrupt_block(block, block_id):
        clean = tile[: block.shape[0], : block.shape[1]]
        return mm.Pepper(0.5)(clean, np.random.default_rng(block_id))

    blank = da.empty((SIDE, SIDE), dtype=np.uint8, chunks=CHUNK_SIDE)
    blank.map_blocks(corrupt_block, meta=blank._meta).to_zarr(path)


def restore_on_cluster(source, destination, threads):
    """Return the seconds to start and to work, and the sum of all processes' peak megabytes."""
    launched = time.perf_counter()
    cluster = LocalCluster(
        n_workers=1, threads_per_worker=threads, host="127.0.0.1", dashboard_address=None
    )
    with cluster, Client(cluster):
        started = time.perf_counter()
        mm.load("pepper")(da.from_zarr(source)).to_zarr(destination)
        ended, client = time.perf_counter(), psutil.Process()
        processes = client, *client.children(recursive=True)
        peak = sum(resident_memory.read_megabytes("VmHWM", process.pid) for process in processes)
    return started - launched, ended - started, peak


@resident_memory.needs_proc
def test_zarr_to_zarr(add_report_line, photo):
    net, corner = mm.load("pepper"), np.s_[-CROP_SIDE:, -CROP_SIDE:]
    with tempfile.TemporaryDirectory() as directory:
        source, destination = (str(Path(directory, name)) for name in ("in.zarr", "out.zarr"))
        write_corrupted_store(source, photo)
        startup_seconds, run_seconds, peak = resident_memory.run_in_new_process(
            restore_on_cluster, source, destination, mm.get_num_threads()
        )
        corrupted, restored = (zarr.open_array(path)[corner] for path in (source, destination))

    inner = np.s_[net.halo :, net.halo :]  # the part lacks what lies above it and to its left
    difference = np.abs(net(corrupted).astype(np.int16) - restored)[inner]
    in_memory = CROP_SIDE**2 / statistics.median(
        timeit.repeat(lambda: net(corrupted), number=1, repeat=3)
    )
    rate = SIDE**2 / run_seconds
    add_report_line(
        f"pepper from Zarr to Zarr, {SIDE}×{SIDE} uint8 in chunks of {CHUNK_SIDE}×{CHUNK_SIDE}"
    )
    add_report_line(f"  {run_seconds:.1f} s, after {startup_seconds:.1f} s of startup")
    add_report_line(f"  {rate / 1e6:.1f} Mpixel/s: {rate / in_memory:.0%} of the rate in memory")
    add_report_line(f"  peak memory of all processes together: {peak:.0f} MB")
    add_report_line(
        f"  on {CROP_SIDE}×{CROP_SIDE}, {np.count_nonzero(difference)} pixels differ from "
        f"the result in memory, by at most {difference.max()}"
    )
    assert difference.max() <= 1
    assert peak < 2e9 / 2**20
