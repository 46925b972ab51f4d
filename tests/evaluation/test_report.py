import json
import re

import numpy as np
import pytest

from ufc_jax.evaluation.guidance_plot import plot_guidance_sweep
from ufc_jax.evaluation.tables import compute_differences, merge_tables
from ufc_jax.metrics.estimates import estimate_means
from ufc_jax.metrics.report import ColumnFormat, Report


def test_report_has_means_intervals_and_standard_deviations():
    noise = np.random.default_rng(0).normal(size=400)
    row = [estimate_means(fid=mean + 20 * (noise - noise.mean())) for mean in (1, 3)]
    report = Report({"pictures": 9}, {"T": {"model": row}, "U": {"copy": [{"psnr": np.inf}]}})
    assert re.search(r"\| model \| 2.00 ± [12]\.\d\d \(too few pictures\) \|", report.markdown())
    assert "too few" not in Report({"pictures": 30_000}, report.tables).markdown()
    tables = json.loads(report.json())["tables"]
    fid = tables["T"]["model"]["fid"]
    assert (fid["mean"], fid["std"], *fid["seeds"]) == pytest.approx((2, 2**0.5, 1, 3))
    assert fid["interval"][0] < 2 < fid["interval"][1]
    assert tables["U"]["copy"]["psnr"]["mean"] is None


def test_report_formats_the_columns_of_a_control():
    tables = {"Label": {"model": [{"accuracy": 0.5, "psnr": 20, "undeclared": 1}]}}
    report = Report({}, tables, columns={"accuracy": ColumnFormat("Accuracy %", 100, 1)})
    header, _, row, *_ = report.markdown().splitlines()
    assert header == "| Label | PSNR ↑ | Accuracy % | undeclared |"
    assert row == "| model | 20.00 | 50.0 | 1.000 |"


def test_paired_differences_are_marked_as_significant_or_within_noise():
    common, noise = np.random.default_rng(0).normal(size=(2, 200))
    first = estimate_means(psnr=10 * common, ssim=common)
    second = estimate_means(psnr=10 * common + 0.5 + noise / 9, ssim=common + noise)
    models = {"A": {"T": {"model": [first]}}, "B": {"T": {"model": [second]}}}
    report = Report({}, merge_tables(models, []), {}, compute_differences(models, []))
    assert [*report.tables["T"]] == ["A: model", "B: model"]
    (row,) = json.loads(report.json())["differences"]["T"].values()
    assert (row["psnr"]["within_noise"], row["ssim"]["within_noise"]) == (False, True)
    assert re.search(r"B - A: model \| \*\*\+0.\d+ ± .* \(within noise\)", report.markdown())


def test_guidance_plot_does_not_parse_labels_as_math():
    table = {str(x): [{"dinov2_kernel": x, "siglip_similarity": x}] for x in (0, 2)}
    assert plot_guidance_sweep({r"runs/$\invalid$": table}).size == (720, 480)
