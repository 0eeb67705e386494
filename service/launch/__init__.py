"""Starting the API, MLflow and a worker as processes."""
