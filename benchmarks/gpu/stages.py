"""Runs commands side by side, each with a log and a time limit."""

import contextlib
import os
import shutil
import signal
import subprocess
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
PASSED, FAILED, SKIPPED = "passed", "FAILED", "skipped"
_GRACE = 5  # seconds in which an interrupted stage may still write what it has


class Stage(NamedTuple):
    name: str
    seconds: float  # it is stopped after these
    command: list[str]
    environment: Mapping[str, str] = {}
    # For an optional tool: what it prints where it cannot work. Then, or if it is not installed,
    # the stage is skipped. Every other stage must pass.
    refusal: str | None = None


class Result(NamedTuple):
    stage: Stage
    outcome: str
    reason: str
    seconds: float
    log: Path

    @property
    def output(self) -> str:
        return self.log.read_text("utf-8", errors="replace")


class _Job:
    def __init__(self, stage: Stage, log: Path) -> None:
        self.stage, self.log, self.start, self.interrupted = stage, log, time.monotonic(), False
        environment = {
            **os.environ,
            "PYTHONUNBUFFERED": "1",
            "PYTHONUTF8": "1",
            **stage.environment,
        }
        with open(log, "w") as file:
            self.process = subprocess.Popen(
                stage.command,
                cwd=ROOT,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                start_new_session=True,
            )

    def poll(self) -> Result | None:
        """A late stage is interrupted first, because pytest prints tracebacks only as it ends."""
        seconds, status = time.monotonic() - self.start, self.process.poll()
        if status is None and seconds > self.stage.seconds and not self.interrupted:
            self.process.send_signal(signal.SIGINT)
            self.interrupted = True
        if status is None and seconds < self.stage.seconds + _GRACE:
            return None
        self.kill()
        result = Result(self.stage, FAILED, f"status {status}", seconds, self.log)
        if self.stage.refusal and self.stage.refusal in result.output:
            return result._replace(outcome=SKIPPED, reason=self.stage.refusal)
        if self.interrupted:
            return result._replace(reason=f"not done in {self.stage.seconds:g} s")
        return result if status else result._replace(outcome=PASSED, reason="")

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)  # its workers too
        self.process.wait()


def run(stages: Sequence[Stage], workers: int, logs: Path) -> Iterator[Result]:
    """Starts the stages in order, and yields each result as it comes."""
    waiting, running = deque(stages), []
    try:
        while waiting or running:
            while waiting and len(running) < workers:
                stage = waiting.popleft()
                log = logs / f"{stage.name}.log"
                if shutil.which(stage.command[0]):
                    running.append(_Job(stage, log))
                else:
                    log.write_text("")
                    outcome = SKIPPED if stage.refusal else FAILED
                    yield Result(stage, outcome, f"{stage.command[0]} is not installed", 0, log)
            for job in list(running):
                if result := job.poll():
                    running.remove(job)
                    yield result
            time.sleep(0.05)
    finally:  # nothing may go on using the GPU after an interrupted report
        for job in running:
            job.kill()
