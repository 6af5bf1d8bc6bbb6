"""Decides which jobs start, where, and why the others wait. No I/O, no clock, no Wiki text."""

from wikibridge.scheduler.results import Decision, Notice, Refusal, SchedulerError
from wikibridge.scheduler.scheduler import Scheduler
from wikibridge.scheduler.state.stored import Changes, FairshareWindow, FinishedJob, Record, Saved

__all__ = [
    "Changes",
    "Decision",
    "FairshareWindow",
    "FinishedJob",
    "Notice",
    "Record",
    "Refusal",
    "Saved",
    "Scheduler",
    "SchedulerError",
]
