import re

import pytest

from support.examples import output_of_example

pytestmark = pytest.mark.no_sanitizer


def decibels(name, folder):
    return [float(figure) for figure in re.findall(r"([\d.]+) dB", output_of_example(name, folder))]


def test_deblurring_brings_the_scan_closer(tmp_path):
    blurred, deblurred = decibels("deblur", tmp_path)
    assert deblurred > blurred + 4


def test_overlapping_patches_denoise_best(tmp_path):
    noisy, side_by_side, overlapping = decibels("patches", tmp_path)
    assert overlapping > max(noisy + 4, side_by_side + 1)
