from datetime import datetime
from itertools import islice, pairwise

from coal_d2.service.config import PlantConfig
from coal_d2.service.shifts import iter_shifts_backward


def test_shifts_are_contiguous_across_a_daylight_saving_transition():
    config = PlantConfig(timezone="Europe/Warsaw", cameras=[{"name": "a", "source": 0}])
    timestamp = datetime.fromisoformat("2026-10-25T06:00+01:00").timestamp()
    shifts = list(islice(iter_shifts_backward(config, timestamp), 4))
    hours = [(shift.name, (shift.end - shift.start) / 3600) for shift in shifts]
    assert hours == [("Early", 8), ("Night", 9), ("Late", 8), ("Early", 8)]
    assert all(earlier.end == later.start for later, earlier in pairwise(shifts))
