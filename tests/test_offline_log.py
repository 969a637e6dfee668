"""The example that reads a log, on files as people save them."""

import runpy

import pytest

import jaxopt_rl as rl
from tests.support import ROOT

EXAMPLE = runpy.run_path(str(ROOT / "examples" / "offline_log.py"))
# State 1 pays 1. One episode is 0, 1, end, and two are 0, 1, 1 until time runs out.
LOG = """episode,state,action,reward,next_state,terminated,truncated
0,0,0,0,1,False,False
0,1,0,1,,True,False
1,0,0,0,1,False,False
1,1,0,1,1,False,True
2,0,0,0,1,False,False
2,1,0,1,1,False,True
"""


def fitted_value(text, folder):
    (folder / "log.csv").write_bytes(text.encode())
    counts, spec = EXAMPLE["read_log"](folder / "log.csv", 2, 1, 4)
    return rl.pessimistic_plan(rl.agents.ucrl2(scale=0), counts, spec).q_values[0, 0, 0]


@pytest.mark.parametrize(
    "text",
    [
        LOG,
        "\N{BYTE ORDER MARK}" + LOG.replace("\n", "\r\n"),
        LOG.replace(",", ", ") + "\n\n",
        LOG.replace("e\n", "e,\n"),
        LOG.replace("True", "1").replace("False", "0"),
        LOG.replace("True", "TRUE "),
        LOG.replace(",,True", ",1,True"),  # the last observation, as Gymnasium returns it
        LOG.replace("False,True", "False,"),
    ],
    ids=range(8),
)
def test_an_end_is_not_a_time_out(text, tmp_path):
    assert fitted_value(text, tmp_path) == pytest.approx(19 / 9)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("1,,0,1,1,False,True", "Row 3 .* no number in states"),
        ("1,1,0,,1,False,True", "Row 3 .* no number in rewards"),
        ("1,1,0,1,,False,True", "Row 3 .* no number in next_states"),
        ("1,1,0,1,1,,True", "Row 3 .* neither true nor false"),
        ("1,1,0,1,1,maybe,True", "Row 3 .* neither true nor false"),
        ("1,1,0,1,2,False,True", "Row 3 .* through a terminal state"),
        ("1,1,0", "Row 3 "),
        ("1,1,0,0,1,1,False,True", "line 5"),  # a decimal comma
    ],
)
def test_a_bad_row_is_named(line, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        fitted_value(LOG.replace("1,1,0,1,1,False,True", line), tmp_path)
