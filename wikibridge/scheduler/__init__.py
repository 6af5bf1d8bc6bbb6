"""Decides which jobs start, where, and why the others wait. No I/O, no clock, no Wiki text."""

from wikibridge.scheduler.scheduler import Scheduler
from wikibridge.scheduler.verdicts import Decision, Notice, Refusal, SchedulerError

__all__ = ["Decision", "Notice", "Refusal", "Scheduler", "SchedulerError"]
