import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial import distance
from scipy.stats import entropy
from skimage import metrics
from sklearn.metrics import mutual_info_score
from toys import noise, picture

import robustbench_clo as clo
from robustbench_clo.measures.images import BY_NAME, measure, order
from robustbench_clo.measures.names import IMAGE_MEASURES


def independent(name, image, reference, bins):
    grey, other_grey = (np.asarray(picture(each).convert("L")) for each in (image, reference))
    levels, other_levels = (each.ravel().astype(int) * bins // 256 for each in (grey, other_grey))
    counts, other_counts = (np.bincount(each, minlength=bins) for each in (levels, other_levels))
    colors, other_colors = (each.numpy().ravel() / 255 for each in (image, reference))
    joint = entropy(np.histogram2d(levels, other_levels, bins, [[0, bins]] * 2)[0].ravel(), base=2)
    return {
        "entropy": lambda: entropy(counts, base=2),
        "joint-entropy": lambda: joint,
        "mi": lambda: mutual_info_score(levels, other_levels) / math.log(2),
        "vi": lambda: metrics.variation_of_information(levels, other_levels).sum(),
        "conditional-entropy": lambda: metrics.variation_of_information(other_levels, levels)[0],
        "kl": lambda: entropy(counts + 0.5, other_counts + 0.5, base=2),
        "l1": lambda: distance.cityblock(colors, other_colors),
        "l2": lambda: distance.euclidean(colors, other_colors),
        "max-norm": lambda: distance.chebyshev(colors, other_colors),
        # One window that covers the image is the global formula.
        "ssim": lambda: metrics.structural_similarity(
            grey, other_grey, win_size=len(grey), use_sample_covariance=False
        ),
        "psnr": lambda: metrics.peak_signal_noise_ratio(other_colors, colors, data_range=1),
    }[name]()


@pytest.mark.parametrize("bins", [None, 5, 256])
@pytest.mark.parametrize("name", IMAGE_MEASURES)
def test_measures_equal_the_scientific_libraries(name, bins):
    reference = noise(1, 9, seed=1)[0]
    images = torch.cat([noise(3, 9), noise(2, 9) // 8 + reference // 2])
    expected = [independent(name, image, reference, bins or 9) for image in images]
    assert measure(name, images, reference, bins).tolist() == pytest.approx(expected, abs=1e-7)
    assert torch.equal(measure(name, images / 255, reference / 255, bins), measure(name, images, reference, bins))


@pytest.mark.parametrize("name", IMAGE_MEASURES)
def test_identical_and_constant_images_give_finite_values(name):
    images = torch.cat([torch.zeros(2, 3, 8, 8), torch.ones(1, 3, 8, 8), noise(1, 8) / 255])
    assert all(measure(name, images, reference).isfinite().all() for reference in images)


@pytest.mark.parametrize("name", sorted(set(IMAGE_MEASURES) - {"entropy"}))
def test_the_declared_direction_puts_the_reference_first(name):
    images = noise(6, 16)
    assert (
        order(name, images, reference=images[4])[0] == order(name, images, reference=images[4], reverse=True)[-1] == 4
    )


@given(st.sampled_from(sorted(set(IMAGE_MEASURES) - {"entropy"})), st.booleans(), st.integers(0, 99))
def test_a_chain_equals_a_plain_loop_for_every_set_in_a_batch(name, reverse, seed):
    sets = noise(12, 4, seed).view(2, 6, 3, 4, 4)
    sign = -1 if BY_NAME[name].high_is_similar != reverse else 1
    for images, found in zip(sets, order(name, sets, chain=True, reverse=reverse), strict=True):
        chain = [int(measure("entropy", images).round(decimals=9).argmin())]
        while left := [row for row in range(6) if row not in chain]:
            values = measure(name, images, images[chain[-1]])
            chain.append(min(left, key=lambda row: round(sign * values[row].item(), 9)))
        assert found.tolist() == chain


def test_ties_keep_their_order_and_the_reference_is_the_plainest():
    image = noise(1, 8)
    images = torch.cat([image, image.flip(3), torch.full_like(image, 7), image.flip(2)])
    assert order("entropy", images).tolist() == order("l1", images).tolist() == [2, 0, 1, 3]
    assert order("entropy", images, reverse=True).tolist() == [0, 1, 3, 2]


def test_mi_never_takes_a_blank_reference():
    images = torch.cat([torch.zeros(1, 3, 8, 8, dtype=torch.uint8), noise(5, 8)])
    assert order("mi", images).tolist() == [*(order("mi", images[1:]) + 1).tolist(), 0]


def test_equivalent_measures_order_alike():
    images = noise(600, 32)  # more than one piece
    assert torch.equal(order("conditional-entropy", images), order("joint-entropy", images))
    assert torch.equal(order("psnr", images), order("l2", images))


def test_bad_measures():
    with pytest.raises(clo.CloBenchError, match="Did you mean ssim"):
        measure("ssm", noise(2))
    with pytest.raises(clo.CloBenchError, match="normalisation"):
        measure("mi", noise(2).float())
    with pytest.raises(clo.CloBenchError, match="cannot be measured"):
        measure("mi", noise(2).permute(0, 2, 3, 1))


@pytest.mark.parametrize("name", ["mi", "l1", "psnr"])
def test_one_set_of_images_meets_several_references(name):
    images = torch.randint(256, (5, 3, 12, 12), generator=torch.Generator().manual_seed(0), dtype=torch.uint8)
    assert torch.equal(
        measure(name, images, images[:2]), torch.stack([measure(name, images, one) for one in images[:2]])
    )
