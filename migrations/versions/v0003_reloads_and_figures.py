"""Changes of weights, what workers say of themselves, and how long a chunk has waited."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.add_column("workers", sa.Column("figures", sa.Text, nullable=False, server_default="{}"))
    op.add_column("chunks", sa.Column("created_at", sa.DateTime(True), nullable=False, server_default=sa.func.now()))
    op.create_table(
        "reloads",
        sa.Column("model", sa.Text, primary_key=True),
        sa.Column("number", sa.Integer, primary_key=True),
        sa.Column("weights", sa.Text, nullable=False),
        sa.Column("revision", sa.Text),
        sa.Column("refusal", sa.Text),
    )
