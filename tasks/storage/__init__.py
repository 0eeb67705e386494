"""Files: uploads, artifacts, and the guard on the paths that a request names."""
