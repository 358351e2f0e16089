import runpy

import numpy as np
import pytest
from helpers import CLASSES, ROOT

from coal_d2 import Segmenter
from coal_d2.data.reader import read_dataset
from coal_d2.evaluation.evaluate import evaluate_segmenter

BENCHMARK = runpy.run_path(str(ROOT / "tools" / "bench" / "rescoring.py"))


@pytest.mark.parametrize("name", ["rt", "dirunet"])
def test_ablation_baseline_matches_evaluate(name, belt_data):
    segmenter = Segmenter.load(name, "openvino")
    samples = read_dataset(belt_data).splits["val"][:2]
    ablations = BENCHMARK["select_ablations"](segmenter.spec)
    baseline, *differences = BENCHMARK["measure_accuracy"](segmenter, samples, ablations)
    report, _ = evaluate_segmenter(segmenter, samples, CLASSES, 0.5, True)
    ap, ap50, _ = np.array(baseline.split(" / "), float)
    assert ap == pytest.approx(report["segm"]["AP"], abs=0.06)
    assert ap50 == pytest.approx(report["segm"]["AP50"], abs=0.06)
    assert len(set(differences)) > 1
