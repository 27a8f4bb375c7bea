"""The watcher of a folder, a bucket or an archive. Start with `polling.watch`."""
