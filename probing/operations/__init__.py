"""One function for each thing that dimprobe does, from a request and a context to an outcome.

The library and the worker both call these. Nothing below them takes a request.
"""
