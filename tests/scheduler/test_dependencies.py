import pytest

from tests.support.bench import Bench, job, nodes
from wikibridge.model import Dependency


def pair(kind):
    return Bench("", nodes(1), [job("child", depends=(Dependency(kind, "parent"),)), job("parent")])


@pytest.mark.parametrize(
    ("kind", "exit_code", "runs"),
    [
        ("afterok", 0, True),
        ("afterok", 1, False),
        ("afternotok", 1, True),
        ("afternotok", 0, False),
        ("afterany", 1, True),
    ],
)
def test_the_ending_decides(kind, exit_code, runs):
    bench = pair(kind)
    assert list(bench.starts()) == ["parent"]
    assert bench.starts() == {}
    bench.finish("parent", exit_code)
    assert bench.reason("child").never != runs
    assert list(bench.starts()) == ["child"] * runs


def test_after_needs_only_a_start():
    bench = pair("after")
    assert [list(bench.starts()), list(bench.starts())] == [["parent"], ["child"]]


def test_an_ending_is_remembered_after_the_manager_forgets_it_and_across_a_restart():
    bench = Bench("", nodes(1), [job("parent")])
    bench.step()
    bench.finish("parent")
    del bench.jobs["parent"]
    bench.restart()
    bench.report(
        jobs=[
            job(n, depends=(Dependency("afterok", p),))
            for n, p in (("child", "parent"), ("orphan", "x"))
        ]
    )
    assert list(bench.starts()) == ["child"]
    assert bench.reason("orphan").text == "it waits for job x to succeed, and no such job is known"


def test_a_job_that_vanished_has_not_succeeded_after_a_restart_either():
    waiting = job("b", depends=(Dependency("afterok", "a"),))
    bench = Bench("", nodes(1), [job("a", on={"n1": 1}), waiting])
    bench.now += 60
    del bench.jobs["a"]
    bench.report(gone_jobs=["a"])
    bench.now += 1
    bench.report(full=True)
    bench.restart()
    assert "left no exit status" in bench.reason("b").text


@pytest.mark.parametrize(
    ("kind", "array", "exit_codes", "runs"),
    [
        ("afterok", "15[].head", (0, 0, 0), True),
        ("afterok", "15[].head", (0, 1, 0), False),
        ("afterok", "15[1,3]", (0, 1, 0), True),
        ("afterok", "15", (0, 0, 1), False),
        ("afternotok", "15[].head", (1, 0, 0), True),
        ("afternotok", "15[].head", (0, 0, 0), False),
        ("afterany", "15[].head", (0, 1, 0), True),
    ],
)
def test_a_whole_array_is_waited_for(kind, array, exit_codes, runs):
    elements = [f"15[{index}].head" for index in (1, 2, 3)]
    child = job("child", depends=(Dependency(kind, array),))
    bench = Bench("", nodes(5), [child, *map(job, [*elements, "151.head"])])
    assert len(bench.starts()) == 4
    for element, exit_code in zip(elements, exit_codes, strict=True):
        assert bench.starts() == {}
        bench.finish(element, exit_code)
        bench.restart()
    assert list(bench.starts()) == ["child"] * runs
    assert runs or bench.reason("child").never


def test_after_an_array_needs_every_start():
    child = job("child", depends=(Dependency("after", "15"),))
    bench = Bench("", nodes(2, 1), [child, *map(job, ["15_1", "15_2", "15_3"])])
    assert len(bench.starts()) == 2
    assert "15_3 to start" in bench.reason("child").text
    bench.finish("15_1")
    bench.finish("15_2")
    assert [list(bench.starts()), list(bench.starts())] == [["15_3"], ["child"]]
