"""What is asked of a result afterwards: controls, baselines, overlap, interventions and aggregates."""
