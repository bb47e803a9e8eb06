"""What a step's time says of the steps to come."""

import os

import pytest

from amptune.trial.pace import Pace


def cpu(user, system):
    return os.times_result((user, system, 0, 0, 0))


@pytest.mark.parametrize(
    ("after", "foreseen"),
    [(cpu(11.5, 6.0), 1.5), (cpu(22.0, 13.0), 1.5), (cpu(10.0, 5.0), 2.5)],
    ids=["one thread", "eight threads", "too little work for the clock to count"],
)
def test_the_kernels_share_is_left_out_of_the_estimate_but_not_of_the_measured_speed(after, foreseen):
    pace = Pace(workers=0)
    for _ in range(4):
        pace.note(2.5, 0.0, cpu(10.0, 5.0), after)
    assert min(pace.foreseen) == pytest.approx(foreseen)
    assert pace.speed(samples_a_step=10)["samples_per_second"] == 4
