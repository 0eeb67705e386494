"""One declaration for each kind of job."""
