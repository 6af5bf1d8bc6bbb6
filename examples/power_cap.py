"""Keeps the cost of power within a budget, when its price changes by the hour.

    PLUGIN power_cap.py:PowerCap prices=prices.csv budget=10

Each line of the table is an hour of the local day and the price of running one processor for it.
"""

import csv
import math
from datetime import datetime
from pathlib import Path

from wikibridge.model import Job
from wikibridge.scheduler import Refusal
from wikibridge.scheduler.interfaces import Running

HOUR = 3600


class PowerCap:
    def __init__(self, prices: Path, budget: float) -> None:
        """`budget` is the most to spend in any one hour."""
        with prices.open(encoding="utf-8-sig", newline="") as file:
            rows = [row for row in csv.reader(file) if row and row[0].strip().isdecimal()]
        self.caps = {}
        for hour, text, *_ in ([*row, ""] for row in rows):
            try:
                price = float(text)
            except ValueError:
                price = math.nan
            if not math.isfinite(price):
                raise ValueError(f"{prices}: the price for hour {hour} is {text!r}, not a number")
            # Power is sometimes free, or paid for.
            self.caps[int(hour)] = round(budget / price, 6) // 1 if price > 0 else math.inf
        if self.caps.keys() != set(range(24)):
            raise ValueError(f"{prices} needs a line HOUR,PRICE for each hour from 0 to 23")

    def check(self, job: Job, now: int, running: Running) -> Refusal | None:
        """The job must fit under the cap of every hour for which it may run."""
        clock = datetime.fromtimestamp(now)
        next_hour = now + HOUR - 60 * clock.minute - clock.second
        # The load only falls as jobs end, so the first day has the worst of every hour.
        for moment in (now, *range(next_hour, now + min(job.wclimit, 24 * HOUR), HOUR)):
            hour = datetime.fromtimestamp(moment).hour
            if running.procs + job.procs <= (cap := self.caps[hour]):
                continue
            used = running.procs
            if moment > now:
                used = sum(other.procs for other in running if other.end > moment)
            if used + job.procs > cap:
                text = (
                    f"power allows {cap:.0f} processors in hour {hour}, and {used} will be in use"
                )
                return Refusal("power", text, retry_at=next_hour)
        return None
