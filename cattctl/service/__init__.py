"""The HTTP service and the folder watcher: two ways to fill one durable queue, over the engine's public API."""
