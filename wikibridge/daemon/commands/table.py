"""Every request, who may make it, and what answers it."""

from collections.abc import Awaitable, Callable, Iterable, Iterator
from itertools import islice
from typing import Any

import trio

from wikibridge.config import ConfigError, change_parameter, show_settings
from wikibridge.control import requests, views
from wikibridge.control.server import Q
from wikibridge.daemon.commands import job_changes, jobs, naming, reservations, statistics
from wikibridge.daemon.handlers import Authority, Caller, Handler
from wikibridge.scheduler import NoSuchJobError, Questions

FIRST_REPORT_WAIT = 5
_ROWS_PER_PAGE = 500

Answer = Callable[[Q, Caller], Awaitable[object]]
View = Callable[[Questions, Q, int], Any]
"""Takes the time as well, and changes nothing."""


def _is_starting(caller: Caller) -> bool:
    daemon = caller.daemon
    if all(map(daemon.scheduler.has_reported, daemon.scheduler.clusters)):
        return False
    health = daemon.health()
    young = 0 <= daemon.core.now() - health.since < FIRST_REPORT_WAIT
    return young and any(each.state == "starting" for each in health.managers)


def _once_reported(answer: Answer[Q]) -> Answer[Q]:
    """Just after a restart, an empty queue or "no such job" would be a lie."""

    async def answer_later(request: Q, caller: Caller) -> object:
        while _is_starting(caller):
            await trio.sleep(0.02)
        await caller.daemon.core.catch_up()
        try:
            return await answer(request, caller)
        except NoSuchJobError as error:
            raise NoSuchJobError(naming.explain_absence(error, caller)) from None

    return answer_later


def _whole(view: View[Q]) -> Answer[Q]:
    async def answer(request: Q, caller: Caller) -> object:
        return view(caller.daemon.scheduler.questions, request, caller.daemon.core.now())

    return answer


def _paged(view: View[Q]) -> Answer[Q]:
    async def answer(request: Q, caller: Caller) -> None:
        for page in view(caller.daemon.scheduler.questions, request, caller.daemon.core.now()):
            await caller.send(page)

    return answer


def _listed(view: View[Q], size: int = _ROWS_PER_PAGE) -> Answer[Q]:
    def pages(questions: Questions, request: Q, now: int) -> Iterator[list[object]]:
        rows = view(questions, request, now)
        while page := list(islice(rows, size)):
            yield page

    return _paged(pages)


async def _change_parameter(request: requests.ChangeParameter, caller: Caller) -> None:
    try:
        settings = change_parameter(caller.daemon.settings, request.line)
    except ConfigError as error:
        # What is only a warning in a file is a refusal here.
        problem = str(error).removeprefix("changeparam: ").replace(" is ignored;", ";")
        raise ConfigError(f"nothing was changed: {problem}") from None
    await caller.daemon.change(settings)


async def _control(request: requests.ControlScheduler, caller: Caller) -> Iterable[str]:
    if request.action == "reload":
        return await caller.daemon.reload()
    if request.action == "stop":
        caller.daemon.stop()
        return []
    caller.daemon.scheduler.operations(caller.daemon.core.now()).pause(request.action == "pause")
    if request.action == "pause":
        await caller.await_answers()
    return []


async def _deposit(request: requests.Deposit, caller: Caller) -> views.Account:
    scheduler = caller.daemon.scheduler
    scheduler.operations(caller.daemon.core.now()).deposit(request.account, request.amount)
    return scheduler.questions.accounts([request.account])[0]


async def _show_config(request: requests.ShowConfig, caller: Caller) -> dict[str, str]:
    return dict(show_settings(caller.daemon.settings, request.everything))


def _look(request: type[Q], answer: Answer[Q]) -> Handler[Q]:
    return Handler(request, _once_reported(answer))


def _change(request: type[Q], answer: Answer[Q], least: Authority = Authority.ANYONE) -> Handler[Q]:
    """Where anyone may ask, the answer checks whose job or reservation it is."""
    return Handler(request, _once_reported(answer), least, changes=True)


def _govern(request: type[Q], answer: Answer[Q]) -> Handler[Q]:
    return Handler(request, answer, Authority.ADMIN1, changes=True)


def handlers() -> list[Handler[Any]]:
    return [
        _look(requests.ShowUsage, _whole(lambda ask, _, __: ask.usage())),
        _look(requests.ShowQueue, jobs.show_queue),
        _look(requests.CheckJob, jobs.check_job),
        _look(requests.ShowStart, jobs.show_start),
        _look(requests.ShowNodes, _listed(lambda ask, query, now: ask.nodes(now, query.node))),
        _look(requests.NameJobs, naming.name_jobs),
        _look(
            requests.ShowNodeUse, _listed(lambda ask, _, now: ask.node_use.shares(ask.nodes(now)))
        ),
        _look(requests.ShowCredentials, _listed(lambda ask, query, _: ask.credentials(query))),
        _look(requests.ShowReservations, _listed(Questions.reservations)),
        _look(requests.ShowBackfill, _listed(Questions.offers, size=1)),
        _look(requests.ShowPriorities, _listed(lambda ask, _, now: ask.priorities(now))),
        _look(requests.ShowWeights, _whole(lambda ask, _, __: ask.weights())),
        _look(requests.ShowFairshare, _whole(lambda ask, _, now: ask.fairshare(now))),
        _look(requests.ShowStatistics, statistics.show_statistics),
        Handler(requests.ShowConfig, _show_config),
        Handler(requests.ShowBalances, _whole(lambda ask, query, _: ask.accounts(query.accounts))),
        _change(requests.CancelJobs, job_changes.cancel_jobs),
        _change(requests.SetHold, job_changes.set_hold),
        _change(requests.ReleaseHold, job_changes.release_hold),
        _change(requests.SetQos, job_changes.set_qos),
        _change(requests.SetPriority, job_changes.set_priority, Authority.ADMIN2),
        _change(requests.RunJob, job_changes.run_job, Authority.ADMIN2),
        _change(requests.ControlJobs, job_changes.control_jobs, Authority.ADMIN2),
        _change(requests.SetReservation, reservations.set_reservation),
        _change(requests.ReleaseReservations, reservations.release_reservations),
        _govern(requests.Deposit, _deposit),
        _govern(requests.ChangeParameter, _change_parameter),
        _govern(requests.ControlScheduler, _control),
    ]
