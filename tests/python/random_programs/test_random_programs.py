"""A short run of the random programs."""

import pytest

from random_programs.check import Campaign, shrink
from random_programs.generate import Generator


@pytest.mark.parametrize("first", [0, pytest.param(1, marks=pytest.mark.sweep)])
def test_random_programs_agree_and_reach_every_generator(first):
    campaign = Campaign()
    reports = [text for seed in range(first, 200, 2) if (text := campaign.report(seed))]
    assert not reports, "\n\n".join(reports)
    assert campaign.exports_enough(), campaign
    assert {
        "map",
        "contraction",
        "attention",
        "softmax",
        "scatter",
        "direct_conv",
        "winograd_product",
    } <= set(campaign.kernels)


def test_a_failure_shrinks_to_its_cause():
    def fails(program):
        return any("F.linear" in step.source for step in program.steps)

    programs = (Generator(seed).generate() for seed in range(100))
    program = next(p for p in programs if fails(p) and len(p.steps) > 3)
    assert len(shrink(program, fails).steps) == 1


def test_rounding_of_large_scores_is_allowed_for():
    assert Campaign().report(17675) is None  # Two keys all but tie, at scores of tens of thousands.


def test_a_size_that_the_export_fixed_may_be_refused():
    assert Campaign().report(2639) is None  # x[::2] of two rows, and then of one.
