"""A pytest plugin. With --no-skips, a test may skip only for hardware or another project's checkout.

So CI notices a lost privilege or program.
"""

import re

import pytest

_EXCUSES = re.compile(r"needs a .*GPU|needs a peer: |needs two cores|this CPU lacks|x86-64 hardware")


def pytest_addoption(parser):
    parser.addoption(
        "--no-skips", action="store_true", help="fail a test that skips for anything but hardware or a peer"
    )


def pytest_configure(config):
    if config.getoption("--no-skips"):
        config.pluginmanager.register(_NoSkips())


class _NoSkips:
    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self):
        return _failed_if_skipped((yield))

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_make_collect_report(self):
        return _failed_if_skipped((yield))


def _failed_if_skipped(report):
    if report.skipped and not hasattr(report, "wasxfail") and not _EXCUSES.search(reason := report.longrepr[2]):
        report.outcome, report.longrepr = "failed", f"--no-skips: {reason}"
    return report
