import pytest

from wikibridge.protocol.errors import RemoteProtocolError
from wikibridge.protocol.hosts import compress_hosts, expand_hosts, parse_task_list


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("", ""),
        ("n[02-03,05]", "n02 n03 n05"),
        ("n[8-11]", "n8 n9 n10 n11"),
        ("n[099-100]", "n099 n100"),
        ("a1,b[1-2]:c, d, ,", "a1 b1 b2 c d"),
        ("r[1-2]n[1-2].x", "r1n1.x r1n2.x r2n1.x r2n2.x"),
    ],
)
def test_ranges_expand_in_order_and_keep_their_zeros(text, names):
    assert expand_hosts(text) == names.split()


def test_compression_does_not_merge_different_paddings():
    names = ["n9", "n10", "n011", "n012", "n1", "login", "login", "g7"]
    assert compress_hosts(names) == "n[9-10,011-012,1],login,login,g7"


@pytest.mark.parametrize(
    ("text", "tasks"),
    [
        ("", {}),
        (":n2:n1:n2", {"n2": 2, "n1": 1}),
        ("n[07-08]*4:n09*2:n07", {"n07": 5, "n08": 4, "n09": 2}),
        ("cl01, cl02, cl01, ,", {"cl01": 2, "cl02": 1}),
    ],
)
def test_task_lists(text, tasks):
    assert parse_task_list(text) == tuple(tasks.items())


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("n[1-999999999]", "more than 131072 hosts"),
        ("n" + "[1-999999999999999999]" * 9, "more than 131072 hosts"),
        ("a[1-100000],b[1-100000]", "more than 131072 hosts"),
        ("n[01-", "do not match"),
        ("n]", "do not match"),
        ("n[3-1]", "rising range"),
        ("n[a]", "rising range"),
        ("n" * 256, "longer than 255"),
    ],
    ids=lambda text: text[:20],
)
@pytest.mark.parametrize("read", [expand_hosts, parse_task_list])
def test_a_bad_or_huge_list_is_refused(read, text, problem):
    with pytest.raises(RemoteProtocolError, match=problem):
        read(text)


@pytest.mark.parametrize("text", ["n*0", "n*x", "*2", "n*2*2", "n[1-9]*999999"])
def test_a_bad_or_huge_task_count_is_refused(text):
    with pytest.raises(RemoteProtocolError, match="tasks"):
        parse_task_list(text)
