"""Which workers are alive. Celery's own ping does nothing on SQLite, and a busy worker cannot answer it."""

from collections.abc import Sequence

from sqlalchemy import delete, insert, select

from tasks.table.database import NOW, LeasingStore
from tasks.table.schema import workers


class Roster(LeasingStore):
    def sign_in(self, name: str, queues: Sequence[str]) -> None:
        """Count this worker as alive for the length of one lease."""
        with self._engine.begin() as connection:
            connection.execute(delete(workers).where((workers.c.name == name) | (workers.c.expires < NOW)))
            connection.execute(insert(workers).values(name=name, queues=list(queues), expires=self._expiry))

    def sign_out(self, name: str) -> None:
        self._change(delete(workers).where(workers.c.name == name))

    def alive(self) -> dict[str, list[str]]:
        """Each live worker's queues."""
        rows = self._read(select(workers.c.name, workers.c.queues).where(workers.c.expires > NOW))
        return {row.name: row.queues for row in rows}

    def served_queues(self) -> set[str]:
        return {queue for queues in self.alive().values() for queue in queues}
