"""A setting that nothing would apply is refused, or draws a warning."""

import pytest

from tests.support.bench import settings
from wikibridge.daemon.preflight import preflight
from wikibridge.errors import WikibridgeError


@pytest.mark.parametrize("parameter", ["NODEALLOCATIONPOLICY", "TASKDISTRIBUTIONPOLICY"])
def test_a_local_policy_needs_its_plugin(parameter):
    with pytest.raises(WikibridgeError, match=f"3: {parameter} LOCAL needs a"):
        preflight(settings(f"{parameter} LOCAL"))


@pytest.mark.parametrize("line", ["JOBNODEMATCHPOLICY EXACTNODE", "USESYSTEMQUEUETIME TRUE"])
def test_a_setting_for_pbs_draws_a_warning_elsewhere(line):
    assert "without a TYPE=PBS" in str(settings(line).warnings)
    assert "TYPE=PBS" not in str(settings(f"RMCFG[torque] TYPE=PBS\n{line}").warnings)
