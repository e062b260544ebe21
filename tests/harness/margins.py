"""A pytest plugin that shows how far sound kernels are from failing their self-test.

    pytest -p tests.harness.margins -m emulated

Each kernel that the tests launch then takes its self-test first, with no verdict stored.
"""

import pytest

from lswm_kernels.runtime import cache, self_test

_PLANTS_FAULTS = (
    "test_denormals",
    "test_self_test",
    "test_tuning",
    "test_training_on",
    "test_races",
    "test_barrier",
)
_shares = []  # for each trial, its largest error over that result's limit


def pytest_collection_modifyitems(items):
    items[:] = [item for item in items if not item.path.name.startswith(_PLANTS_FAULTS)]


@pytest.fixture(autouse=True)
def measured_self_test(monkeypatch, record_property):
    read, find_fault = cache.read, self_test.find_fault

    def measure(trial):
        results = trial.run()
        errors = {
            name: self_test.scaled_error(results[name].cpu(), x) for name, x in trial.exact.items()
        }
        record_property("share", max(error / trial.limits[name] for name, error in errors.items()))
        return find_fault(trial._replace(run=iter([results, trial.run()]).__next__))

    monkeypatch.setenv("LSWM_KERNELS_SELF_TEST", "1")
    monkeypatch.setattr(cache, "read", lambda key: None if key.startswith("verdict") else read(key))
    monkeypatch.setattr(self_test, "find_fault", measure)


def pytest_runtest_logreport(report):
    if report.when == "call":
        _shares.extend(
            (value, report.nodeid) for name, value in report.user_properties if name == "share"
        )


def pytest_terminal_summary(terminalreporter):
    terminalreporter.section(f"the largest of {len(_shares)} trials' errors, over their limits")
    for share, test in sorted(_shares, reverse=True)[:10]:
        terminalreporter.line(f"{share:.2f}  {test}")
