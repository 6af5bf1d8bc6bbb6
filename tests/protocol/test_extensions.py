import pytest
from msgspec.structs import replace

from wikibridge.model import Dependency, Job, NodeSet, Request
from wikibridge.protocol.extensions import apply_extensions


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("second try; qos matters? yes", {}),
        ("ADVRES", {"flags": {"ADVRES"}}),
        ("ADVRES:meta.3", {"flags": {"ADVRES"}, "reservation": "meta.3"}),
        ("FLAGS:ADVRES:r.1,preemptee", {"flags": {"ADVRES", "PREEMPTEE"}, "reservation": "r.1"}),
        ("JOBFLAGS:RESTARTABLE;FLAGS:IGNNODEPOLICIES", {"flags": {"RESTARTABLE"}}),
        ("QUEUEJOB:FALSE", {"flags": {"NOQUEUE"}}),
        ("QUEUEJOB:TRUE", {}),
        ('"qos:special;SID:silverA"', {"qos": "special", "extra": (("SID", "silverA"),)}),
        ("x=NACCESSPOLICY:singleuser", {"node_access": "SINGLEUSER"}),
        ("NODESET:ONEOF:PROCSPEED:3,4", {"node_set": NodeSet("ONEOF", "PROCSPEED", ("3", "4"))}),
        ("NODESET:ONEOF:NETWORK", {"node_set": NodeSet("ONEOF", "NETWORK")}),
        ("PARTITION:math:geology", {"partitions": ("math", "geology")}),
        ("PREF(FEATURE:a,FEATURE:b)", {"preferred_features": ("a", "b")}),
        (
            "DEPEND=afterok:1?DEPEND:after:2",
            {"depends": (Dependency("afterok", "1"), Dependency("after", "2"))},
        ),
        ("DMEM:512;TPN:4", {"requests": (Request(memory=512, tasks_per_node=4),)}),
        ("GRES:tape,matlab@2", {"requests": (Request(gres=(("tape", 1), ("matlab", 2))),)}),
        ("HOSTLIST:a,b", {"requests": (Request(hosts=(("a", 1), ("b", 1))),)}),
    ],
)
def test_each_extension(text, expected):
    assert apply_extensions(Job("1"), text) == Job("1", **expected)


def test_text_cannot_take_away_what_the_manager_says_that_a_job_uses():
    request = Request(memory=900, gres=(("gpu", 2),), tasks_per_node=2)
    job = Job("1", requests=(request,), node_access="SINGLEJOB", partitions=("a", "b"))
    text = "DMEM:1;GRES:gpu@1;TPN:9;NACCESSPOLICY:SHARED;PARTITION:b:c"
    assert apply_extensions(job, text) == replace(job, partitions=("b",))


@pytest.mark.parametrize(
    "text", ["DMEM:lots", "NODESET:ONEOF", "HOSTLIST:n[1-999999999]", "PARTITION:b", "TPN:-1"]
)
def test_a_malformed_extension_blocks_the_job_and_the_others_still_apply(text):
    job = apply_extensions(Job("1", partitions=("a",)), text + ";QOS:high")
    assert job.blocked.startswith(f"its extension {text.split(':')[0]}:")
    assert job.qos == "high"
