"""What the scheduler places is written as whole chunks, and read back as the same booking."""

import re
from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.bench import Bench, job
from wikibridge.adapters.pbs.openpbs.exec_vnode import read_exec_vnode, write_exec_vnode
from wikibridge.adapters.pbs.openpbs.requests import with_chunks
from wikibridge.adapters.pbs.placement import usage
from wikibridge.adapters.pbs.resources import Resource
from wikibridge.adapters.pbs.site import PbsSite
from wikibridge.model import Node

COUNTED = Resource("long", "hn")
SITE = PbsSite(resources={"ncpus": COUNTED, "ngpus": COUNTED, "mem": Resource("size", "hn")})
NODES = {
    node.name: node
    for host in "abc"
    for node in (
        Node(host, procs=0, gres=(("ngpus", 2),), host=host),
        *(Node(f"{host}[{part}]", procs=4, memory=10, host=host) for part in range(3)),
    )
}
CHUNKS = st.tuples(st.integers(1, 3), st.integers(0, 7), st.integers(0, 15_000), st.integers(0, 1))


@settings(max_examples=100, deadline=None, derandomize=True)
@given(st.lists(CHUNKS, min_size=1, max_size=3), st.sampled_from(["free", "scatter", "pack"]))
def test_each_chunk_gets_exactly_what_it_asked_for_on_one_host(parts, place):
    select = "+".join("{}:ncpus={}:mem={}kb:ngpus={}".format(*part) for part in parts)
    listed = with_chunks(job("1"), {"schedselect": select, "Resource_List.place": place}, SITE)
    for start in Bench("", list(NODES.values()), [listed.job]).decide():
        text = write_exec_vnode(listed, start.placement, NODES, SITE)
        given_chunks = []
        for chunk in re.findall(r"\((.*?)\)", text):
            assert len({piece[0] for piece in chunk.split("+")}) == 1
            amounts = Counter()
            for name, amount in re.findall(r":(\w+)=(\d+)", chunk):
                amounts[name] += int(amount)
            given_chunks.append((amounts["ncpus"], amounts["mem"], amounts["ngpus"]))
        assert given_chunks == [tuple(amounts) for count, *amounts in parts for _ in range(count)]
        planned = usage(listed.job, start.placement)
        for node, taken in usage(
            listed.job, read_exec_vnode(text, listed.job.requests, SITE)
        ).items():
            assert taken <= planned[node]
