"""What an export can lack although the user asked for it, and the warning that says so."""

import logging
import shlex
from collections import Counter
from typing import Literal

from fleet.wording import plural

log = logging.getLogger(__name__)

Gap = Literal["no_rendered_prompt", "already_answered", "unknown_cut"]
Gaps = Counter[Gap]
"""How many jobs have each gap."""

_WARNINGS: dict[Gap, str] = {
    "no_rendered_prompt": (
        "rendered_prompt is empty for {jobs}. A job has none if it has not run, or if an earlier version of Tokenmill"
        " stored its result."
    ),
    "already_answered": (
        "`--format sft` left out {jobs} whose prompt ends with an assistant's message, since the answer would be a"
        " second one in a row. To replace such messages, enqueue the rows with --drop-last-answer."
    ),
    "unknown_cut": (
        "`--format sft` left out {jobs} whose prompt was cut, since the result does not hold the messages that the"
        " model saw. To redo with whole prompts: producer retry {run} --truncated"
    ),
}


def warn_of_gaps(gaps: Gaps, run_name: str) -> None:
    for gap, count in gaps.items():
        log.warning(_WARNINGS[gap].format(jobs=plural(count, "job"), run=shlex.quote(run_name)))
