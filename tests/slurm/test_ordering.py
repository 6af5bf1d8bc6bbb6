"""The priorities that put Slurm's queue in our order."""

from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.slurm.recorded import RecordedSlurm
from wikibridge.adapters.slurm import ordering
from wikibridge.adapters.slurm.ordering import BY_FACTOR, DIRECT, MOST_RANKED, descending

BANDS = st.sampled_from([BY_FACTOR, DIRECT])


@given(BANDS, st.lists(st.integers(-3, 70_000), max_size=30))
def test_the_result_falls_within_the_band_and_is_then_left_alone(band, offsets):
    new = descending([band.low + offset for offset in offsets], band)
    assert all(a > b for a, b in pairwise([band.high, *new, band.low]))
    assert descending(new, band) == new


@settings(max_examples=10, deadline=None)
@given(BANDS, st.integers(0, MOST_RANKED - 1), st.integers(0, MOST_RANKED - 1))
def test_a_job_that_moves_costs_one_update(band, source, target):
    old = descending([0] * MOST_RANKED, band)
    old.insert(target, old.pop(source))
    assert sum(a != b for a, b in zip(old, descending(old, band), strict=True)) <= 1


@pytest.mark.parametrize(
    ("plugin", "field"), [("multifactor", "SiteFactor"), ("basic", "Priority")]
)
async def test_a_held_job_is_not_touched_and_the_same_order_costs_nothing(plugin, field):
    slurm = RecordedSlurm().only("plain", "held", "once")
    slurm.edit("config", "= lua", "= (null)")
    slurm.edit("config", "priority/multifactor", f"priority/{plugin}")
    adapter, jobs = slurm.adapter(mode="PRIORITY"), [*map(slurm.id, ("once", "held", "plain"))]
    await adapter.poll()
    for _ in range(2):
        await adapter.order(jobs)
    assert [line.split()[1] for line in slurm.sent] == [f"JobId={job}" for job in jobs[::2]]
    assert all(f" {field}=" in line for line in slurm.sent)


async def test_a_job_that_falls_behind_gets_its_old_priority_without_a_release(monkeypatch):
    monkeypatch.setattr(ordering, "MOST_RANKED", 1)
    slurm = RecordedSlurm().only("plain", "once")
    slurm.edit("config", "= lua", "= (null)")
    slurm.edit("config", "priority/multifactor", "priority/basic")
    adapter, jobs = slurm.adapter(mode="PRIORITY"), [*map(slurm.id, ("once", "plain"))]
    await adapter.poll()
    for order in (jobs, jobs[::-1], jobs[::-1]):
        await adapter.order(order)
    assert slurm.sent[2:] == [f"update JobId={jobs[0]} Priority=1"]
