"""The HTTP service. Start with `server.serve`.

A request passes the `guard` and takes one of the `routes`, which calls the `service`. The guard asks `access` who
the caller is. A browser gets the `worklist`, the `reports` and the other `pages`.
"""
