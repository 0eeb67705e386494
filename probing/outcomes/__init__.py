"""What each kind of job returns. The library, the client, the command line and MLflow all use these classes."""
