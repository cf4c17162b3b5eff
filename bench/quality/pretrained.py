"""The PSNR of the pretrained models, beside their baselines.

Usage: python -m bench.quality.pretrained [TABLE...] [--skip-baselines]

The baselines' scores are cached, so an interrupted run resumes. Biharmonic inpainting is given the
mask and BM3D the noise level; the models get neither.
"""

import argparse
import functools

import numpy as np
import scipy.ndimage
from skimage.restoration import inpaint_biharmonic

import maxmorph as mm
from bench.support import datasets, resumable_runner

# The rest of bsds400 is for tuning.
TEST_PHOTO_COUNT = 40
IMAGE_SETS = "classic", "bsds40"
NOISE_SIGMAS = 15, 25, 50
DETECTING_MODELS = "pepper", "salt-and-pepper", "text", "impulse"


@functools.cache
def read_test_images(name):
    if name == "bsds40 colour":
        return datasets.read_images("bsds400")[:TEST_PHOTO_COUNT]
    return datasets.read_grey_images("bsds400" if name == "bsds40" else name)[:TEST_PHOTO_COUNT]


def score_model(restore, name, degrade):
    """Image i is degraded with seed i."""
    pairs = enumerate(read_test_images(name))
    return np.mean([mm.metrics.psnr(restore(degrade(x, seed)), x) for seed, x in pairs]).item()


def score_biharmonic(name, degrade):
    def restore(damaged, mask):
        return (255 * inpaint_biharmonic(damaged, mask)).round().clip(0, 255).astype(np.uint8)

    return resumable_runner.compute_mean_psnr(restore, read_test_images(name), degrade)


def score_best_median(name, degrade):
    filters = [functools.partial(scipy.ndimage.median_filter, size=size) for size in (3, 5, 7)]
    return max(score_model(median, name, degrade) for median in filters)


def score_denoiser(denoise, image, sigma, seed):
    """The noise is not clipped, as is usual in the literature, and the result is."""
    clean = image / 255
    noisy = mm.GaussianNoise(sigma / 255)(clean, seed)
    return mm.metrics.psnr(denoise(noisy).clip(0, 1), clean)


def score_bm3d(image, sigma, seed):
    import bm3d

    profile = bm3d.BM3DProfile()
    profile.num_threads = 1
    function = bm3d.bm3d_rgb if image.ndim == 3 else bm3d.bm3d
    return score_denoiser(lambda noisy: function(noisy, sigma / 255, profile), image, sigma, seed)


def read_central_crops(name, size):
    """Return the whole images if `size` is None."""
    images = read_test_images(name)
    if size is None:
        return images
    return [x[(x.shape[0] - size) // 2 :, (x.shape[1] - size) // 2 :][:size, :size] for x in images]


def score_bm3d_on_set(name, sigma, crop_size):
    images = enumerate(read_central_crops(name, crop_size))
    return float(np.mean([score_bm3d(image, sigma, seed) for seed, image in images]))


def format_comparison(score, baseline):
    if baseline is None:
        return [f"{score:.2f}", "", ""]
    return [f"{score:.2f}", f"{baseline:.2f}", f"{score - baseline:+.2f}"]


def print_denoising_table(run_baselines, crop_size=None):
    cases = [(name, sigma) for name in ("bsds40", "bsds40 colour") for sigma in NOISE_SIGMAS]
    jobs = {
        f"bm3d {sigma} on {name}, crop {crop_size}": functools.partial(
            score_bm3d_on_set, name, sigma, crop_size
        )
        for name, sigma in cases
    }
    baselines, net, rows = run_baselines(jobs), mm.load("denoise"), []
    for (name, sigma), key in zip(cases, jobs, strict=True):
        images = enumerate(read_central_crops(name, crop_size))
        score = np.mean([score_denoiser(net, image, sigma, seed) for seed, image in images])
        rows.append([name, sigma, *format_comparison(score, baselines.get(key))])
    resumable_runner.print_table(["Images", "Sigma", "denoise", "BM3D", "Gain"], rows)


def print_jpeg_table(run_baselines):
    net, rows = mm.load("jpeg"), []
    for name in "classic", "bsds40 colour":
        for quality in 10, 30, 70:
            scores = [score_model(f, name, mm.JpegCompression(quality)) for f in (net, np.asarray)]
            rows.append([name, quality, *format_comparison(*scores)])
    resumable_runner.print_table(["Images", "Quality", "jpeg", "Input", "Gain"], rows)


def generate_inpainting_cases():
    """Yield the model, a label, the degradation, the baseline, and the key of its cached score."""
    for p in 0.05, 0.5, 0.75, 0.875:
        yield "pepper", p, mm.Pepper(p), score_biharmonic, f"biharmonic {p}"
    for p in 0.1, 0.3, 0.5, 0.7, 0.9:  # a seed selects the same pixels as for Pepper
        yield "salt-and-pepper", p, mm.SaltAndPepper(p), score_biharmonic, f"biharmonic {p}"
    for size, text in datasets.make_paper_texts().items():
        yield "text", size, text, score_biharmonic, f"biharmonic text {size}"
    for p in 0.1, 0.25, 0.4:
        yield "impulse", p, mm.RandomImpulse(p), score_best_median, f"median {p}"


def print_inpainting_table(run_baselines):
    cases, rows = list(generate_inpainting_cases()), []
    baselines = run_baselines(
        {
            f"{key} on {name}": functools.partial(baseline, name, degrade)
            for name in IMAGE_SETS
            for _, _, degrade, baseline, key in cases
        }
    )
    for model, label, degrade, _, key in cases:
        rows.append([model, label])
        for name in IMAGE_SETS:
            score = score_model(mm.load(model), name, degrade)
            rows[-1] += format_comparison(score, baselines.get(f"{key} on {name}"))
    columns = [column for name in IMAGE_SETS for column in (name, "Baseline", "Gain")]
    resumable_runner.print_table(["Model", "Damage", *columns], rows)


def print_undamaged_table(run_baselines):
    rows = []
    for model in DETECTING_MODELS:
        net = mm.load(model)
        for name in "bsds40", "bsds40 colour":
            pairs = [(net(image), image) for image in read_test_images(name)]
            scores = [mm.metrics.psnr(*pair) for pair in pairs]
            changed = np.mean([np.not_equal(*pair).mean() for pair in pairs])
            rows.append(
                [model, name, f"{np.median(scores):.1f}", f"{min(scores):.1f}", f"{changed:.3%}"]
            )
    resumable_runner.print_table(["Model", "Images", "Median", "Worst", "Changed"], rows)


TABLES = {
    "denoising": print_denoising_table,
    # BM3D takes about an hour of CPU time on the whole photos.
    "denoising-crops": functools.partial(print_denoising_table, crop_size=128),
    "jpeg": print_jpeg_table,
    "inpainting": print_inpainting_table,
    "undamaged": print_undamaged_table,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", choices=list(TABLES))
    parser.add_argument("--skip-baselines", action="store_true")
    arguments = parser.parse_args()
    run_baselines = (lambda jobs: {}) if arguments.skip_baselines else resumable_runner.run_jobs
    for name in arguments.tables or TABLES:
        TABLES[name](run_baselines)
        print(flush=True)


if __name__ == "__main__":
    main()
