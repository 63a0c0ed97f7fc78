"""Which weights a run belongs to, and which a worker has loaded."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"

# A run belongs to the one revision that its results came from. Sessions, and runs with several, belong to none.
_FILL_IN_WEIGHTS = """
    UPDATE runs SET weights = used.revision FROM (
        SELECT run_id, min(setup::json ->> 'revision') AS revision FROM stints WHERE has_results
        GROUP BY run_id HAVING count(DISTINCT setup::json ->> 'revision') = 1
    ) AS used WHERE runs.id = used.run_id AND runs.session IS NULL
"""


def upgrade() -> None:
    op.add_column("runs", sa.Column("weights", sa.Text))
    op.add_column("workers", sa.Column("weights", sa.Text))
    op.execute(_FILL_IN_WEIGHTS)
