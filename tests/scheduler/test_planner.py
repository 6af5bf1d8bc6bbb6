"""The planner against a second-by-second count."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from wikibridge.scheduler.planner.demand import Demand
from wikibridge.scheduler.planner.planner import Booking, Planner
from wikibridge.scheduler.planner.search import Search
from wikibridge.scheduler.planner.windows import Access, Grant, ReservationWindow

NOW, HORIZON, NODES, SIZE = 100, 60, 3, (4, 6)
ANYONE = Access()

node = st.integers(0, NODES - 1)
amounts = st.fixed_dictionaries({0: st.integers(1, 3), 1: st.integers(0, 4)})
pieces = st.dictionaries(node, amounts, min_size=1)
seconds = st.integers(1, 12)
spans = st.lists(st.tuples(seconds, seconds, pieces), max_size=4)


class Model:
    """A planner, and beside it what is free in each second."""

    def __init__(self, running, holds, windows, later):
        self.planner = planner = Planner()
        planner.resize(2, NODES)
        planner.now = NOW
        for resource, size in enumerate(SIZE):
            for index in range(NODES):
                planner.set_node(resource, index, size, None)
        self.free = np.repeat(planner.capacity[None], HORIZON, axis=0)
        self.reserved = np.zeros((HORIZON, NODES), bool)
        for _, length, taken in running:
            planner.book(self.booking(0, length, taken))
        for delay, length, taken in holds:
            planner.reserve(self.booking(delay, length, taken))
        for _, length, taken in later:
            planner.book(self.booking(0, length, taken))
        for delay, length, taken in windows:
            self.reserved[delay : delay + length, list(taken)] = True
        planner.set_windows(
            [
                ReservationWindow(
                    str(number), NOW + delay, NOW + delay + length, np.array(list(taken))
                )
                for number, (delay, length, taken) in enumerate(windows)
            ]
        )

    def booking(self, delay, length, taken):
        for index, amounts in taken.items():
            for resource, amount in amounts.items():
                self.free[delay : delay + length, resource, index] -= amount
        return Booking("job", NOW + delay, NOW + delay + length, taken, ANYONE)

    def room(self, demand, delay, length):
        least = self.free[delay : delay + length].min(axis=0)
        return self.count(demand, least) * ~self.reserved[delay : delay + length].any(axis=0)

    def count(self, demand, level, nodes=None):
        nodes = np.arange(NODES) if nodes is None else nodes
        return demand.room(level, nodes, self.planner.capacity)


models = st.builds(Model, spans, spans, spans, spans)
demands = st.builds(lambda a, b: Demand(((0, a), (1, b))), st.integers(1, 2), st.integers(1, 3))


@settings(max_examples=300)
@given(models, demands, st.integers(0, 20), seconds)
def test_available_is_the_least_free_in_any_second(model, demand, delay, length):
    level = model.planner.available(NOW + delay, NOW + delay + length, ANYONE)
    assert model.count(demand, level).tolist() == model.room(demand, delay, length).tolist()


@settings(max_examples=300)
@given(models, demands, st.integers(1, 9), st.integers(0, 10), seconds, st.integers(1, NODES))
def test_earliest_is_the_first_second_that_fits(model, demand, tasks, delay, length, nodes):
    usable = np.arange(NODES) < nodes
    fitting = (t for t in range(delay, 40) if model.room(demand, t, length).dot(usable) >= tasks)
    found = Search(model.planner, length, ANYONE).earliest(
        usable,
        lambda level, nodes: model.count(demand, level, nodes),
        tasks,
        NOW + delay,
    )
    assert found == next((NOW + t for t in fitting), None)


def test_a_grant_opens_a_fence_for_its_overlap_only():
    planner = Model([], [], [(10, 20, {0: {}})], []).planner
    brief = Access((Grant("0", overlap=5),))
    assert planner.available(NOW, NOW + 15, brief)[0, 0] == 4
    assert planner.available(NOW, NOW + 16, brief)[0, 0] <= 0
    assert planner.available(NOW, NOW + 99, Access((Grant("0"),)))[0, 0] == 4
