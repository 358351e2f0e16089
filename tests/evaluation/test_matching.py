from dataclasses import replace

from helpers import make_box_lumps, make_sample

from coal_d2.data.formats.coco import to_coco_results
from coal_d2.evaluation.matching import UNMATCHED, match_results

BOX = (0, 0, 20, 20)


def test_duplicate_with_the_lower_score_is_unmatched():
    results = to_coco_results(make_box_lumps([BOX, (0, 0, 20, 15)], scores=[0.25, 0.75]), 1)
    (matches,) = match_results([make_sample(make_box_lumps([BOX]))], results)
    assert matches.scores.tolist() == [0.75, 0.25]
    assert matches.matched_indices.tolist() == [0, UNMATCHED]


def test_prediction_inside_a_crowd_is_omitted():
    sample = make_sample(make_box_lumps([BOX]))
    sample.annotations[0] = replace(sample.annotations[0], crowd=True)
    results = to_coco_results(make_box_lumps([(2, 2, 8, 8), (50, 50, 60, 60)]), 1)
    (matches,) = match_results([sample], results)
    assert matches.results == results[1:]


def test_box_matching_needs_no_masks():
    result = {"image_id": 1, "category_id": 1, "bbox": [0, 0, 20, 18], "score": 0.9}
    (matches,) = match_results([make_sample(make_box_lumps([BOX], [1]))], [result], use_boxes=True)
    assert matches.matched_classes.tolist() == [1]
