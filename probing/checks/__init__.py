"""Controls, rival rankings and stability: what a result must survive."""
