"""When shares are dealt again. The devices here are numbers: each call does 12 units of work."""

import numpy as np

from meta_backend.errors import DeviceError
from meta_backend.runtime.balancing import Balancer, Proposal


def run(speeds_by_call, price=0.0, divide=lambda shares: 12 * np.array(shares)):
    """The seconds of each call, and how often other shares were planned."""
    balancer, work, seconds, asked = Balancer(), np.array([6.0, 6.0]), [], []

    def propose(shares):
        asked.append(shares)
        return Proposal(divide(shares), divide(shares), price)

    for speeds in speeds_by_call:
        seconds.append(round(max(work / speeds), 6))
        if (plan := balancer.observe(work, work / speeds, propose)) is not None:
            work = plan
        if balancer._search:
            balancer._search.thread.join(30)
    return seconds, len(asked)


def test_shares_follow_a_device_that_slows_down_and_recovers():
    seconds, plans = run([(2, 2)] * 2 + [(2, 1)] * 6 + [(2, 2)] * 6)
    assert seconds == [3, 3, 6, 6, 6, 6, 4, 4, 4, 4, 4, 4, 3, 3]
    assert plans == 2


def test_noise_and_passing_neighbours_change_nothing():
    assert run([(2, 1.9)] * 10)[1] == 0
    assert run([(2, 1), (2, 1), (2, 2)] * 4)[1] == 0
    assert run([(2, 1), (1, 2)] * 6)[1] == 0


def test_weights_move_only_once_the_old_shares_have_cost_as_much():
    assert run([(2, 1)] * 9, price=13)[0] == [6] * 7 + [4] * 2


def test_work_that_divides_no_better_is_planned_only_once():
    assert run([(2, 1)] * 10, divide=lambda shares: np.array([6.0, 6.0])) == ([6] * 10, 1)


def test_shares_that_do_not_fit_leave_the_old_ones():
    def refuse(shares):
        raise DeviceError("it does not fit")

    assert run([(2, 1)] * 10, divide=refuse) == ([6] * 10, 1)
