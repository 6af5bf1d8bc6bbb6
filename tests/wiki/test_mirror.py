import trio
from hypothesis import given
from hypothesis import strategies as st

from tests.support.wiki_peers import job
from wikibridge.adapters.tracker import Tracker
from wikibridge.adapters.wiki.client.mirror import JobMirror
from wikibridge.protocol.jobs import parse_job

ids = st.sampled_from("123")
good = st.builds(job, ids, st.sampled_from(["Idle", "Running", "Hold"])).map(str.encode)
bad = st.builds(job, ids, st.just("Dancing")).map(str.encode) | st.just(b"junk")
history = st.lists(st.tuples(st.booleans(), st.lists(good | bad, max_size=5)), max_size=6)


def mirror_of(tracker, parsed):
    def parse(record):
        parsed.append(record)
        return [parse_job(record)]

    return JobMirror("rm", tracker, parse)


@given(history, st.lists(good, unique_by=lambda record: record[0]))
def test_whatever_came_before_a_good_listing_is_the_truth_and_is_parsed_once(steps, last):
    async def play():
        tracker, follower, parsed = Tracker(), Tracker(), []
        mirror = mirror_of(tracker, parsed)
        for incremental, records in [*steps, (False, last)]:
            await mirror.take(records, since=int(incremental), began=0)
            follower.apply(tracker.take())
        assert follower.jobs == {each.id: each for each in map(parse_job, last)}
        parsed.clear()
        await mirror.take(last, since=0, began=0)
        assert not (parsed or mirror.problems or tracker.pending)

    trio.run(play)
