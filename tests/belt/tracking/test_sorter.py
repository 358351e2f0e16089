from dataclasses import replace

import numpy as np
import pytest
from disc_belt import FPS, LARGE_DISC_DIAMETER, PIXELS_PER_FRAME, crop_frame, render_disc_belt, segment_discs

from coal_d2.belt.calibration import Calibration
from coal_d2.belt.stream import BeltStream
from coal_d2.belt.tracking.sorter import Encoder, Nozzles, Sorter


def collect_picks(sorter, transform=np.asarray):
    stream = BeltStream(segment_discs, Calibration.from_scale(1), pick_line=500)
    belt = render_disc_belt()
    picks = []
    for index in range(20, 70):
        for event in stream.push(transform(crop_frame(belt, index)), index / FPS):
            picks.append(sorter.create_pick(event, stream))
    return [pick for pick in picks if pick is not None]


@pytest.mark.parametrize(
    "transform", [np.asarray, np.flipud, lambda image: image.swapaxes(0, 1)], ids=["down", "up", "right"]
)
def test_pick_has_edge_times_and_nozzles_in_any_belt_direction(transform):
    (pick,) = collect_picks(Sorter(["Gangue"], latency=0.1, nozzles=Nozzles(16, 10, 20)), transform)
    message = pick.to_json(0)
    speed = PIXELS_PER_FRAME * FPS
    # At 5 s the lump's center is 60 mm into the field of view. The nozzles are 500 mm past 0.6 of its length.
    center_time = 5 + (0.6 * 240 + 500 - 60.5) / speed - 0.1
    half_duration = LARGE_DISC_DIAMETER / 2 / speed
    times = [message["leading_time"], message["pick_time"], message["trailing_time"]]
    assert times == pytest.approx([center_time - half_duration, center_time, center_time + half_duration], abs=0.012)
    assert message["across_mm"] == pytest.approx([155, 246], abs=2)
    assert message["nozzles"] == [8, 9, 10, 11, 12, 13]
    assert not message["late"]
    assert pick.to_json(center_time)["late"]


def test_sorter_selects_by_size():
    sizes = [pick.lump.size for pick in collect_picks(Sorter(min_size=30, max_size=40))]
    assert len(sizes) > 10
    assert min(sizes) >= 30
    assert max(sizes) <= 40


@pytest.mark.parametrize("counts_per_mm", [4, -4])
def test_encoder_counts_are_correct_across_wrap(counts_per_mm):
    (pick,) = collect_picks(Sorter(["gangue"]))
    encoder = Encoder(counts_per_mm, wrap=1000)
    assert encoder.add_counts(pick).encoder_counts is None
    for time in np.arange(3, pick.time - 0.05, 0.1):
        encoder.record_reading(time, round(time * 240 * counts_per_mm) % 1000)
    expected = [(pick.time * 240 + distance) * counts_per_mm % 1000 for distance in pick.remaining_distances]
    assert encoder.add_counts(pick).encoder_counts == pytest.approx(expected, abs=2)
    assert encoder.add_counts(replace(pick, time=pick.time + 5)).encoder_counts is None
