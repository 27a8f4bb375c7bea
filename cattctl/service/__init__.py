"""The HTTP service (`http`) and the watcher (`watch`): two ways to fill one durable queue of jobs.

`store` keeps the jobs, `runner` works through them, and `scorer` gives each to an engine. All use only the public API.
"""
